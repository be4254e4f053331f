"""The Qwen Omni Thinkers on the real vLLM engine, on a CPU, with tiny seeded checkpoints."""

import pytest

from omni_core import Omni
from omni_core.api import InputError, Text
from support.qwen import LENGTH, QUESTION, StockThinker, picture, sound

pytestmark = pytest.mark.vllm

SETTINGS = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**22}
SETTINGS |= {"max_model_len": 512, "max_num_seqs": 2, "skip_mm_profiling": True}


@pytest.mark.parametrize("name", ["qwen3_omni", "qwen2_5_omni"])
def test_a_thinker_alone_gives_transformers_tokens(name, tmp_path):
    model = StockThinker(name, tmp_path)
    with Omni(model.folder, kind="text", engine="vllm", **SETTINGS) as omni:
        (stage,) = omni.status()["stages"]
        assert stage["effective"]["engine"] == "vllm"
        for media in ([], [sound(0)], [picture(0)], [picture(1), sound(1)]):
            chunks = omni.stream(QUESTION, input=media, max_tokens=LENGTH)
            tokens = [
                token for chunk in chunks if isinstance(chunk, Text) for token in chunk.tokens
            ]
            assert tokens == model.expected(media)[0], media
        with pytest.raises(InputError, match="`modalities` must be"):
            omni.generate(QUESTION, modalities=["audio"])
