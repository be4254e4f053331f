"""vLLM's tensor parallelism, as two real gloo ranks on a CPU."""

import psutil
import pytest

from omni_core import Omni
from omni_core.api import OmniError
from support.runtime import eventually, is_gone
from support.text import save_model

pytestmark = pytest.mark.vllm

ENGINE = {"engine": "vllm", "max_model_len": 256, "kv_cache_memory_bytes": 2**24}


def test_two_ranks_give_the_embedded_engines_tokens_and_a_dead_one_ends_the_request(tmp_path):
    save_model(tmp_path, "llama", hidden_size=128, head_dim=32)

    def answer(omni):
        return omni.generate("Count to ten.", temperature=0, max_tokens=12)[0].text

    with Omni(tmp_path, dtype="float32") as alone:
        expected = answer(alone)
    assert len(expected) >= 12
    with Omni(tmp_path, dtype="float32", tensor_parallel_size=2, **ENGINE) as omni:
        assert omni.status()["stages"][0]["effective"]["tensor_parallel_size"] == 2
        assert answer(omni) == expected
        cores = (core for host in psutil.Process().children() for core in host.children())
        ranks = [child for core in cores for child in core.children() if child.net_connections()]
        assert len(ranks) == 2
        stream = omni.stream("Count to ten.", min_tokens=200, max_tokens=200)
        next(stream)
        ranks[1].kill()
        with pytest.raises(OmniError, match="Stage 0"):
            list(stream)
    eventually(lambda: all(is_gone(rank.pid) for rank in ranks))
