"""At a fixed sparsity the work grows with the square of the tokens, but the memory must not."""

import json

from support import python

# A new process, since memory that earlier tests freed would hide a peak.
MEASURE = """
import json, math, psutil, torch
from omni_core.api import BlockSparseAttention
from omni_core.bench.worker import peak_memory, reset_peak_memory
from omni_core.kernels.fused import fused_problem
from omni_core.kernels.platforms import open_platform

selector = open_platform("cpu")

def added_peak(kernel, tokens):
    others = tokens // 64 - 4
    chosen = torch.rand(1, 1, others, others).topk(math.ceil(others / 10)).indices + 4
    query, key, value = torch.randn(3, 1, tokens, 1, 64)
    call = BlockSparseAttention(
        input=query, key=key, value=value, scale=0.125, block_size=64, global_blocks=4,
        block_lengths=torch.full((others + 4,), 64, dtype=torch.int32), chosen=chosen.int(),
    )
    before = psutil.Process().memory_info().rss
    reset_peak_memory()
    selector.run(fused_problem(call), kernel, lambda kernel: call)
    return (peak_memory() - before) / query.nbytes

peaks = {}
for kernel in selector.ranking("block_sparse_attention"):
    peaks[kernel.name] = [added_peak(kernel.name, tokens) for tokens in (1024, 16384, 32768)][1:]
print(json.dumps(peaks))
"""


def test_the_peak_is_a_fixed_multiple_of_the_queries():
    # At 32,768 tokens, a dense mask would be 128 times the queries, and all kept scores 60 times.
    peaks = json.loads(python(MEASURE, MALLOC_MMAP_THRESHOLD_="65536"))
    native, reference = peaks.pop("cpu.block_sparse_attention"), peaks.popitem()[1]
    assert all(1 <= peak < 6 for peak in native)
    assert all(1 <= peak < 16 for peak in reference)
