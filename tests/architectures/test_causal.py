"""Runs every causal language model class of transformers, with tiny seeded weights."""

from contextlib import closing

import pytest
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.recognition import kinds_of
from omni_core.stages.text.memory import estimate_text_model
from support.causal_models import (
    Pending,
    assert_same,
    load_stock,
    prompt_of,
    save_tiny,
    stock_answer,
    tiny_settings,
)
from support.text import text_stage

pytestmark = pytest.mark.architectures

HYBRID = ["mamba", "hybrid"] * 2
COMPASS_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
ASSISTANT = tiny_settings(transformers.Gemma4TextConfig) | {"model_type": "gemma4_text"}
ASSISTANT |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
ASSISTANT |= {"num_kv_shared_layers": 4}
CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50, "use_cache": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": COMPASS_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {
        **{f"swa_{name}": 4 for name in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "head_dim")},
        **{f"swa_{name}": 8 for name in ("qk_nope_head_dim", "v_head_dim")},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "intermediate_size": 48,
        "activation_sparsity_pattern": [0.9, 0.0] * 2,
    },
    "gemma4_assistant": {"text_config": ASSISTANT},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "num_key_value_heads": 1, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    # As in its checkpoints. Only some of transformers' attention functions apply a shorter one.
    "moshi": {"sliding_window": 128},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [8, 16],
        "attn_layers": ["local"] * 2,
    },
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": HYBRID, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": HYBRID, "layer_types": HYBRID, "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}
"""What a configuration needs beside the usual small sizes."""
STOCK_FAILS = {
    "gemma3n": "requires the timm library",  # For its pictures. gemma3n_text is its language model.
    # These two draft tokens from another model's states.
    "gemma4_assistant": "get_seq_length|shared_kv_states",
    "gemma4_unified_assistant": "get_seq_length|shared_kv_states",
    # These two write audio codes, and the mapping gives them a configuration that they cannot read.
    "musicgen": "has no attribute",
    "musicgen_melody": "has no attribute",
}
"""The classes on which stock `generate` fails when it is given only text, with its error."""

PROMPTS = [prompt_of(21), prompt_of(6, seed=1)]
ANSWER_LENGTH = 5


def one_type_for_each_class():
    """Prefers the type of a language model alone to that of a larger model around it."""
    by_class = {}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        is_its_own = name.lower().startswith(model_type.replace("_", "").replace("-", ""))
        if name not in by_class or model_type.endswith("_text") or is_its_own:
            by_class[name] = model_type
    return sorted(by_class.values())


@pytest.mark.parametrize("model_type", one_type_for_each_class())
def test_it_gives_the_tokens_of_stock_generate(model_type, tmp_path):
    changes = CHANGES.get(model_type, {})
    if model_type in STOCK_FAILS:
        with pytest.raises(Exception, match=STOCK_FAILS[model_type]):
            stock_answer(load_stock(save_tiny(tmp_path, model_type, **changes)), PROMPTS[0], 2)
        return
    folder = save_tiny(tmp_path, model_type, **changes)
    stock = load_stock(folder)
    expected = [stock_answer(stock, prompt, ANSWER_LENGTH) for prompt in PROMPTS]

    config = StageConfig(kind="text", model=str(folder), values={"dtype": "float32"})
    assert estimate_text_model(config, open_platform("cpu").platform).weight_bytes > 0
    if model_type != "whisper":  # Its decoder alone needs `kind: text`.
        assert kinds_of(str(folder)) == ("text",)
    # The prompts run at once, and the first is longer than a step and than a sliding window.
    with closing(text_stage(folder, max_num_batched_tokens=16)) as stage:
        answers = [Pending(stage.engine, prompt, ANSWER_LENGTH) for prompt in PROMPTS]
        for answer, stock_tokens in zip(answers, expected, strict=True):
            assert_same(answer.result(), stock_tokens)
