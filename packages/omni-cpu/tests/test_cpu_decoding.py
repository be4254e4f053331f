"""Each instruction set's kernels for a decoding step, and the tape. `ci/sanitize` runs these."""

from dataclasses import replace

import pytest
import torch

from omni_core.api import Linear, OmniError, PagedAttention, SwiGlu
from omni_core.kernels.platforms import start_backend
from omni_core.testing import kernels as conformance
from omni_core.testing.subject import Subject
from omni_cpu import BACKEND, _native, recording
from omni_cpu.kernels.decoding import attend_paged, linear
from omni_cpu.kernels.fused import swiglu

every_isa = pytest.mark.parametrize("isa", _native.INSTRUCTION_SETS)
BEST = _native.INSTRUCTION_SETS[0]


@every_isa
@pytest.mark.parametrize("operator", ["linear", "paged_attention", "rms_norm", "rope", "swiglu"])
def test_against_float64(isa, operator, monkeypatch):
    monkeypatch.setenv("OMNI_CPU_ISA", isa)
    selector = start_backend(BACKEND)
    subject = Subject(BACKEND, selector)
    assert selector.architecture == isa
    # rms_norm and rope also take bfloat16.
    cases = {"rms_norm": 24, "rope": 24, "paged_attention": 15}.get(operator, 12)
    assert conformance.check(operator, f"cpu.{operator}", subject) == f"{cases} cases"


@every_isa
def test_every_float16_is_widened_exactly(isa):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weight = torch.zeros(len(numbers), 33, dtype=torch.float16)
    for column in (5, 32):  # One is read in a vector, and the other by itself.
        weight.zero_()[:, column] = numbers
        output = linear(isa, Linear(input=torch.ones(1, 33), weight=weight))[0]
        torch.testing.assert_close(output, numbers.float(), rtol=0, atol=0, equal_nan=True)


@every_isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_is_rounded_alike_alone_and_in_any_batch(isa, dtype):
    x, weight = torch.randn(131, 1001), torch.randn(45, 1001).to(dtype)
    alone = torch.cat([linear(isa, Linear(input=row[None], weight=weight)) for row in x])
    for rows in (*range(2, 14), 131):
        assert torch.equal(linear(isa, Linear(input=x[:rows], weight=weight)), alone[:rows])


@every_isa
@pytest.mark.parametrize(("heads", "dim", "window"), [(3, 64, None), (14, 80, None), (1, 16, 21)])
def test_a_token_attends_alike_however_its_prompt_was_cut(isa, heads, dim, window):
    tokens = 75
    query, (key, value) = torch.randn(tokens, 2 * heads, dim), torch.randn(2, tokens, 2, dim)

    def attend_in_chunks(size):
        caches = {
            "key_cache": torch.full((5, 2, dim, 16), torch.nan),
            "value_cache": torch.full((5, 2, 16, dim), torch.nan),
        }
        outputs = []
        for positions in torch.arange(tokens, dtype=torch.int32).split(size):
            call = PagedAttention(
                input=query[positions],
                key=key[positions],
                value=value[positions],
                blocks=torch.tensor([[3, 0, 4, 2, 1]], dtype=torch.int32),
                sequences=torch.zeros_like(positions),
                positions=positions,
                scale=0.2,
                window=window,
                **caches,
            )
            outputs.append(attend_paged(isa, call))
        return torch.cat(outputs)

    one_by_one = attend_in_chunks(1)
    for size in (7, tokens):
        assert torch.equal(attend_in_chunks(size), one_by_one)


def paged(**changes):
    tables = {"blocks": [[1, 0]], "sequences": [0], "positions": [17]} | changes
    return PagedAttention(
        **{name: torch.randn(1, 1, 16) for name in ("input", "key", "value")},
        **{name: torch.randn(2, 1, 16, 16) for name in ("key_cache", "value_cache")},
        **{name: torch.tensor(values, dtype=torch.int32) for name, values in tables.items()},
        scale=1.0,
    )


@pytest.mark.parametrize(
    "bad",
    [{"blocks": [[2, 0]]}, {"blocks": [[0, -1]]}, {"sequences": [1]}, {"positions": [32]}],
    ids=str,
)
def test_tables_that_point_outside_are_refused_in_a_replay_too(bad):
    with pytest.raises(ValueError, match="outside the"):
        attend_paged(BEST, paged(**bad))
    call = paged()
    replay, _ = recording.capture(lambda: attend_paged(BEST, call))
    for name, values in bad.items():
        getattr(call, name).copy_(torch.tensor(values))
    with pytest.raises(ValueError, match="outside the"):
        replay()


def test_a_tape_follows_its_inputs_and_keeps_what_it_reads_alive():
    def work(call):
        first = y = linear(BEST, call)
        for _ in range(5):
            y = linear(
                BEST, replace(call, input=swiglu(BEST, SwiGlu(input=y, gate=y)), residual=first)
            )
        return y

    x, weight = torch.randn(2, 32), torch.randn(32, 32) / 20
    copy = Linear(input=x, weight=weight.clone())
    replay, output = recording.capture(lambda: work(copy))
    copy.weight = None
    for _ in range(2):
        x.normal_()
        replay()
        assert torch.equal(output, work(Linear(input=x, weight=weight)))


def test_torchs_own_operations_cannot_be_recorded():
    x = torch.ones(2)
    with pytest.raises(OmniError, match=r"no graphs for torch's operations, such as aten\.add"):
        recording.capture(lambda: x + 1)
