"""Every spelling of a setting resolves to one value."""

import json
from pathlib import Path

import pytest

from omni_core.api import InputError
from omni_core.cli.parser import build_parser
from omni_core.config.lora import Lora
from omni_core.config.settings import SPELLINGS, resolve
from omni_core.config.tiling import Tiling
from omni_core.config.values import byte_count


def flags(*words):
    given = vars(build_parser().parse_args(["plan", "model", *words]))
    return resolve({name: given[name] for name in given.keys() & SPELLINGS}, command_line=True)


def layer(**options):
    return {"mode": "layer", "layer_options": options}


def test_one_strategy_in_every_spelling(monkeypatch):
    compact = {"mode": "layer", "components": ["text_encoder", "dit"], "pin_memory": True}
    spellings = [
        flags("--offload", "layer"),
        flags("--enable-layerwise-offload"),
        flags("--enable-layerwise-offload", "--enable-cpu-offload"),
        flags("--diffusion-offload-config", json.dumps(compact)),
        flags("--diffusion-offload-config", '{"mode": "layer"}', "--enable-layerwise-offload"),
        resolve({"offload": compact}),
        resolve({"offload": layer(dit={"weight_transfer": "rank-local", "resident_layers": 0})}),
    ]
    monkeypatch.setenv("OMNI_OFFLOAD", "layer")
    assert {settings.offload for settings in spellings} == {flags().offload}
    assert flags().sources["offload"] == "OMNI_OFFLOAD"
    assert flags("--offload", "none").offload.mode == "none"


@pytest.mark.parametrize(
    ("given", "strategy"),
    [
        ({}, "none"),
        ({"enable_cpu_offload": False}, "none"),
        ({"max_memory": "1G"}, "auto"),
        ({"enable_cpu_offload": True}, "module"),
        ({"offload": layer(dit={"resident_layers": 2})}, "distributed-layer"),
        ({"offload": layer(text_encoder={"weight_transfer": "allgather"})}, "distributed-layer"),
        (
            {"enable_layerwise_offload": True, "enable_distributed_layerwise_offload": True},
            "distributed-layer",
        ),
    ],
)
def test_strategies(given, strategy):
    assert resolve(given).offload.strategy == strategy


def test_the_distributed_flag_gathers_only_the_denoiser():
    compact = resolve({"offload": layer(dit={"weight_transfer": "allgather"})})
    assert flags("--enable-distributed-layerwise-offload").offload == compact.offload


def test_the_compact_form_reads_back_and_only_the_legacy_flag_stages_the_vae():
    offload = resolve(
        {"offload": layer(dit={"resident_layers": 2}) | {"pin_memory": False}}
    ).offload
    assert resolve({"offload": offload.compact()}).offload == offload
    assert "vae" in flags("--enable-cpu-offload").offload.components
    assert "vae" not in flags("--offload", "module").offload.components


def test_only_the_command_line_plans_by_default():
    assert (flags().offload.mode, flags().vae_tiling.tiles) == ("auto", True)
    assert (resolve({}).offload.mode, resolve({}).vae_tiling.tiles) == ("none", False)
    assert flags("--vae-tiling", "off", "--vae-use-slicing").vae_tiling == Tiling(slices=True)
    assert flags("--vae-tiling", "512").vae_tiling == Tiling(tiles=True, tile=512)


def test_adapters_and_their_scales():
    both = "--lora", "a", "--lora-path", "b"
    assert flags(*both, "--lora-scale", "2").lora == (Lora("a", 2), Lora("b", 2))
    assert flags(*both, "--lora-scale", "2", "--lora-scale", "-1").lora[1] == Lora("b", -1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"offload": "layer s"}, "Did you mean 'layer'"),
        ({"offload": {"mode": "layer", "component": ["dit"]}}, "Did you mean 'components'"),
        ({"offload": layer(dit={"resident_layer": 1})}, "Did you mean 'resident_layers'"),
        ({"offload": layer(unet={})}, "Unknown key in `layer_options`"),
        ({"offload": {"components": ["dit"]}}, "no `mode`"),
        ({"offload": {"mode": ["layer"]}}, "Unknown offload mode"),
        ({"offload": {"mode": "layer", "components": []}}, "must be a list"),
        ({"offload": {"mode": "layer", "components": ["vae"]}}, "Unknown offload component"),
        ({"offload": {"mode": "layer", "pin_memory": "no"}}, "true or false"),
        ({"offload": layer(dit={}) | {"mode": "module"}}, "no effect in module mode"),
        ({"offload": layer(dit={}) | {"components": ["text_encoder"]}}, "not in `components`"),
        ({"offload": layer(dit={"resident_layers": -1})}, "whole number from 0"),
        ({"offload": layer(text_encoder={"resident_layers": 1})}, "only for dit"),
        (
            {"offload": layer(dit={"resident_layers": 1, "weight_transfer": "allgather"})},
            "cannot be combined",
        ),
        ({"offload": {"mode": "layer"}, "enable_cpu_offload": True}, "Give only one"),
        ({"offload": "auto", "enable_cpu_offload": True}, "Give only one"),
        ({"offload": "module", "diffusion_offload_config": {"mode": "layer"}}, "disagree"),
        ({"diffusion_offload_config": "{'mode': 'layer'}"}, "not JSON"),
        ({"diffusion_offload_config": '{"mode": "layer", "mode": "module"}'}, "given twice"),
        ({"diffusion_offload_config": "[" * 50_000}, "not JSON"),
        ({"vae_tiling": False, "vae_use_tiling": True}, "disagree"),
        ({"max_memory": "lots"}, "such as 8GiB"),
        ({"max_memory": 0}, "such as 8GiB"),
        ({"lora_scale": 0.5}, "for 0 LoRAs"),
        ({"lora": ["a", "b", "c"], "lora_scale": [1, 2]}, "2 `lora_scale` values for 3"),
        ({"cache_config": {"threshold": 1}}, "no backend"),
        ({"cache_backend": "first_block_cache", "cache_config": '{"treshold": 1}'}, "'threshold'"),
    ],
)
def test_refusals(given, message):
    with pytest.raises(InputError, match=message):
        resolve(given)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("OMNI_MAX_MEMORY", "half")
    with pytest.raises(InputError, match="OMNI_MAX_MEMORY is wrong"):
        resolve({})


def test_sizes():
    sizes = ["4096", 4096, "2 GB", "2GiB", "2g", "1.5MiB", "7b"]
    counts = [4096, 4096, 2 * 10**9, 2**31, 2**31, 3 * 2**19, 7]
    assert [byte_count("size", size) for size in sizes] == counts


def test_components_from_flags_and_from_python():
    flags = ["vae=owner/vae?a=b", "controlnet=one", "controlnet=two"]
    expected = {"vae": "owner/vae?a=b", "controlnet": ("one", "two")}
    assert resolve({"components": flags}).components == expected
    assert resolve({"components": {"vae": Path("a"), "unet": None}}).components == {"vae": "a"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"components": ["vae"]}, "NAME=SOURCE"),
        ({"components": {"vae": object()}}, "must be a folder"),
        ({"components": {"../vae": "a"}}, "not a component's name"),
        ({"ip_adapter_scale": 0.5}, "for 0 IP-Adapters"),
        ({"ip_adapter": {"path": "a", "scale": 2}, "ip_adapter_scale": 1}, "not both"),
        ({"ip_adapter": {"path": "a", "scale": "2"}}, "must be a number"),
        ({"ip_adapter": ["a"] * 9}, "at most 8"),
        ({"textual_inversion": {"path": "a", "tokn": "b"}}, "Did you mean 'token'"),
        ({"textual_inversion": {"path": "a", "token": " "}}, "must be a word"),
        ({"textual_inversion": True}, "must be a path"),
    ],
)
def test_parts_and_adapters_that_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        resolve(arguments)
