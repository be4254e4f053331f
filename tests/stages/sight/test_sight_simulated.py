"""Image-text-to-text models on the simulated accelerator, with tiny seeded stand-ins."""

import pytest

from omni_core.plugin.errors import ContextLengthError
from support.sight_models import StockModel, answer, picture, save_sight_model, sight_stage

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("name", ["mistral3", "qwen3_vl", "gemma3"])
def test_it_gives_stock_generates_answers_before_and_after_sleep(simulated, tmp_path, name):
    stock = StockModel(save_sight_model(tmp_path, name))
    platform = simulated.selector.backend.name
    with sight_stage(tmp_path, platform, kv_cache_memory_bytes="16MiB", max_model_len=512) as stage:
        for _ in range(2):
            for pictures in ([picture(0)], []):
                assert answer(stage, "What?", pictures) == stock.answer("What?", pictures)
            stage.sleep()()


def test_a_second_engine_for_pictures_takes_no_length_from_text(simulated, tmp_path):
    save_sight_model(tmp_path, "gemma3")
    simulated.capacity = 2**26
    platform = simulated.selector.backend.name
    keys = {"gpu_memory_utilization": 0.9, "max_num_batched_tokens": 64, "max_model_len": 8192}
    with sight_stage(tmp_path, platform, **keys) as stage:
        assert stage.effective()["max_model_len"] == 8192
        longest = stage.engine.longest_with_pictures
        assert longest < 8192
        assert f"with pictures, a sequence has {longest} tokens at most" in stage.explain()
        assert answer(stage, "What?", [picture(0)])[0]
        with pytest.raises(ContextLengthError, match=f"with pictures.* {longest}"):
            answer(stage, "a" * longest, [picture(0)])
