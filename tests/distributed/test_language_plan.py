"""Where a language model is cut for tensor parallelism, and which models are refused."""

import json

import pytest
import torch
import transformers

from omni_core.api import InputError
from omni_core.cli import main
from omni_core.distributed.language_plan import CutAxis, largest_share, plan_cuts
from omni_core.planning.head_shares import head_shares, most_key_heads
from support.quantized_files import SIZES, write_language_model
from support.text import save_language_model

THINKER = {"hidden_size": 2048, "head_dim": 128, "num_attention_heads": 32, "vocab_size": 152_064}
THINKER |= {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768}
SMOL = {"model_type": "llama", "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49_152}
SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
SMOL |= {"tie_word_embeddings": True, "max_position_embeddings": 2048}


def skeleton(model_type, **changes):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(("heads", "key_heads"), [(9, 3), (32, 4), (28, 4), (8, 1), (5, 5)])
def test_every_head_has_one_rank_which_holds_its_keys(heads, key_heads):
    for ranks in range(1, heads + 1):
        for layer in range(3):
            shares = head_shares(heads, key_heads, ranks, layer)
            assert len(shares) == ranks
            assert [head for share in shares for head in share.heads] == list(range(heads))
            for share in shares:
                read = {head // (heads // key_heads) for head in share.heads}
                assert read == set(share.key_heads) != set()


def test_ranks_take_turns_at_the_larger_share():
    assert most_key_heads(heads=9, key_heads=3, ranks=2, layers=30) == 45


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_a_mixture_of_the_real_thinkers_widths_is_shared_evenly(ranks):
    model = skeleton("qwen3_moe", **THINKER | {"num_hidden_layers": 3})
    assert 1 / ranks < largest_share(model, ranks) < 1.02 / ranks
    experts = next(cut for cut in plan_cuts(model, ranks) if cut.axis is CutAxis.EXPERT_WIDTH)
    assert {len(share) for share in experts.shares} == {768 // ranks}


@pytest.mark.parametrize(
    ("model_type", "ranks", "reason"),
    [
        ("gpt2", 2, "no plan for gpt2"),
        ("gpt_neox", 2, "packs several projections"),
        ("phi3", 2, "divides its layers.*qkv_proj|divides its layers.*o_proj"),
        ("olmo2", 2, "divides its layers.*_proj"),
        ("llama", 5, "only 4 attention heads. Use fewer ranks"),
    ],
)
def test_what_cannot_be_divided_is_refused_by_name(model_type, ranks, reason):
    with pytest.raises(InputError, match=f"`tensor_parallel_size: {ranks}` cannot.*({reason})"):
        plan_cuts(skeleton(model_type), ranks)


def plan(capsys, model, *flags):
    status = main(["plan", str(model), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)


def test_the_plan_counts_each_ranks_share_on_its_own_device(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SMOL))
    flags = "--platform", "cuda", "--device-memory", "8GiB", "--stage-overrides"
    whole, halved = (
        plan(capsys, tmp_path, *flags, json.dumps({"0": {"engine": "embedded", **keys}}))[1]
        for keys in ({}, {"tensor_parallel_size": 2})
    )
    one, each = (report["stages"][0]["memory_estimate"] for report in (whole, halved))
    assert each["weight_bytes"] == pytest.approx(one["weight_bytes"] / 2, rel=1e-3)
    assert each["cache_bytes"] == one["cache_bytes"] // 2
    assert [(device["device"], device["needed_bytes"]) for device in halved["devices"]] == [
        ("cuda:0", each["needed_bytes"]),
        ("cuda:1", each["needed_bytes"]),
    ]


def test_the_plan_refuses_to_part_a_quantized_block(tmp_path, capsys):
    path = write_language_model(tmp_path / "model.gguf")
    assert plan(capsys, path, "--tensor-parallel-size", "2")[0] == 0
    status, report = plan(capsys, path, "--tensor-parallel-size", "4")
    assert status == 2
    assert "only 96 wide, and is quantized in blocks of 32" in report["cannot_run"][0]

    flags = "--tensor-parallel-size", "4", "--quantization", "int8"
    (tmp_path / "plain").mkdir()
    status, report = plan(capsys, save_language_model(tmp_path / "plain"), *flags)
    assert status == 2
    assert "int8 weights are stored in blocks of 64 inputs" in report["cannot_run"][0]
