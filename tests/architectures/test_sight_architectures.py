"""Every image-text-to-text architecture that can be built offline, against stock `generate`."""

import json

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from support.sight_models import (
    WITHOUT_TEXT,
    StockModel,
    answer,
    picture,
    save_sight_model,
    sight_stage,
)

pytestmark = pytest.mark.architectures

NOT_FOR_PICTURES = {
    *("evolla", "instructblipvideo", "mistral4", "pi0", "pi05", "shieldgemma2"),
    *("qwen2_5_omni_thinker", "qwen3_omni_moe_thinker"),  # Their families' tests run them.
}
NEED_ANOTHER_PACKAGE = {"fast_vlm", "gemma3n", "perception_lm", "smolvlm", "udop"}
WITHOUT_STAND_IN = {
    *("apertus1p5", "chameleon", "cohere_compass", "cosmos3_edge", "deepseek_ocr2"),
    *("diffusion_gemma", "dots3_note", "emu3", "fuyu", "granite4_vision"),
    *("hunyuan_vl", "inkling_mm_model", "llava_onevision1_5", "muse_spark"),
    *("pp_chart2table", "qwen4_exp", "unlimited_ocr"),
}
"""`save_sight_model` makes nothing of these that stock `generate` runs."""
SWEPT = sorted(
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.keys()
    - NOT_FOR_PICTURES
    - NEED_ANOTHER_PACKAGE
    - WITHOUT_STAND_IN
)


@pytest.mark.parametrize("model_type", SWEPT)
def test_it_answers_about_a_picture_as_stock_generate_does(model_type, tmp_path):
    stock = StockModel(save_sight_model(tmp_path, model_type))
    question = "" if model_type in WITHOUT_TEXT else "What is it?"
    with sight_stage(tmp_path) as stage:
        print(model_type, *stage.explain(), sep="\n")
        # The last finds its features, and any prefix, in the caches.
        expected = {seed: stock.answer(question, [picture(seed)]) for seed in (0, 1)}
        for seed in (0, 1, 0):
            ours = answer(stage, question, [picture(seed)])
            assert ours == expected[seed]
        assert ours != expected[1], "the stand-in does not look at its picture"
        if stock.processor.chat_template:
            assert answer(stage, question) == stock.answer(question)


@pytest.mark.parametrize(
    ("model_type", "window"),
    [
        ("mistral3", {}),
        ("gemma3", {}),
        (
            "qwen2_5_vl",
            {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]},
        ),
    ],
)
def test_a_prompt_of_several_steps_and_pictures_keeps_to_the_window(model_type, window, tmp_path):
    file = save_sight_model(tmp_path, model_type) / "config.json"
    config = json.loads(file.read_text())
    config["text_config"] |= window | {"sliding_window": 40}
    file.write_text(json.dumps(config))
    stock = StockModel(tmp_path)
    question = "Which of these is the brightest? " * 5
    pictures = [picture(1, (160, 56)), picture(2, (56, 200)), picture(3)]
    with sight_stage(tmp_path, max_num_batched_tokens=48, max_model_len=1024) as stage:
        for shown in ([], pictures, pictures[::-1]):
            assert answer(stage, question, shown) == stock.answer(question, shown)
