"""Image-text-to-text models on the simulated accelerator, with tiny seeded stand-ins."""

import pytest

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
