"""An image-text-to-text model on the real vLLM engine, on a CPU, with a tiny seeded checkpoint."""

import pytest

from omni_core import Omni
from omni_core.api import Text
from support.sight_models import LENGTH, StockModel, picture, save_sight_model

pytestmark = pytest.mark.vllm

SETTINGS = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**23}
SETTINGS |= {"max_model_len": 512, "max_num_seqs": 2, "skip_mm_profiling": True}


def test_it_gives_transformers_tokens_about_pictures(tmp_path):
    stock = StockModel(save_sight_model(tmp_path, "qwen2_5_vl"))
    with Omni(tmp_path, engine="vllm", **SETTINGS) as omni:
        for pictures in ([], [picture(0)], [picture(1), picture(2, (96, 56))]):
            chunks = omni.stream("What?", input=pictures, max_tokens=LENGTH, temperature=0)
            texts = [chunk for chunk in chunks if isinstance(chunk, Text)]
            tokens = [token for text in texts for token in text.tokens]
            assert tokens == stock.answer("What?", pictures)[0]
