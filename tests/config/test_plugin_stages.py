"""Other packages' keys, kinds and stages: how they are validated, chosen and planned."""

import json
from pathlib import Path

import pytest

from omni_core.cli import main
from omni_core.config.deploy.schema import json_schema, stage_keys
from omni_core.plugin import InputError
from omni_core.plugin.choice import record_of
from omni_core.runtime.preflight import providers_to_check
from omni_core.runtime.stage_providers import possible_providers, provider_of
from support import plugin_source
from support.deploy import family_source, installing_families, one, resolved

TOY = """
from enum import Enum
from pydantic import BaseModel, Field, field_validator

class Brush(Enum):
    FINE = "fine"
    BROAD = "broad"

class PaintKeys(BaseModel):
    coats: int = Field(2, ge=1, le=4, description="How many coats")
    brush: Brush = Brush.FINE
    seed: str | None = None  # It is also one of vLLM's arguments.

    @field_validator("coats")
    @classmethod
    def not_three(cls, coats):
        if coats == 3:
            raise ValueError("three is unlucky")
        return coats

class DiffusionKeys(BaseModel):
    glaze: bool | None = None
    task_type: str | None = None  # Another family has it too, with fewer values.

def recognize(files):
    return {"paint": ("paint",), "glazed": ("diffusion",)}.get(model_config(files).get("toy"), ())

def make_stage(setup): ...
"""
BOTH_KINDS = "{'paint': f'{__name__}:%s', 'diffusion': f'{__name__}:%s'}"


@pytest.fixture
def install_family(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield from installing_families(tmp_path, monkeypatch)


@pytest.fixture
def toy(install_family):
    source = family_source(
        "toy",
        TOY,
        recognize="recognize",
        recipes="[Recipe(HERE / 'toy.yaml')]",
        stages=BOTH_KINDS % ("make_stage", "make_stage"),
        keys=BOTH_KINDS % ("PaintKeys", "DiffusionKeys"),
    )
    recipe = "stages: [{stage_id: 0, kind: diffusion, model: nobody/toy}]"
    install_family("toy", source, files={"toy.yaml": recipe})
    for name in ("paint", "glazed"):
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps({"toy": name}))
    Path("stock").mkdir()
    Path("stock/model_index.json").write_text("{}")


@pytest.fixture
def vendor(install_plugin):
    """A backend with a diffusion stage of its own, and two attention kernels."""
    body = """
from omni_core.plugin import Default
def kernels():
    import torch
    from omni_core.api import Kernel, Limits
    common = dict(operator="attention", load=lambda: print, limits=Limits(dtypes={torch.float32}))
    return [Kernel(name="vendor.slow", **common), Kernel(name="vendor.fast", **common)]
"""
    defaults = """{
        "kernel_order": Default(("vendor.fast",), "it is fast"),
        "offload": Default("module", "its device is small"),
    }"""
    stages = "{'diffusion': 'libvendor:VendorStage'}"
    install_plugin("vendor", plugin_source("vendor", body, stages=stages, defaults=defaults))
    return record_of("vendor")


def planned(capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["stages"]


def test_a_familys_keys_resolve_like_ours(toy):
    stage = one("brush: broad\nseed: lucky", "paint", stage_overrides={0: {"seed": "other"}})
    assert [stage.values[key] for key in ("coats", "brush", "seed")] == [2, "broad", "other"]
    sources = [stage.sources[key] for key in ("coats", "brush", "seed")]
    assert sources == ["the default of Toy", "a.yaml:3", "--stage-overrides"]
    assert stage.not_applying == ()
    assert one("coats: 1", "paint", coats=4).spec_fields()["settings"]["coats"] == 4
    assert stage_keys()["coats"].description == "How many coats"
    assert "coats" in json.loads(json_schema())["$defs"]["StageEntry"]["properties"]


@pytest.mark.parametrize(
    ("keys", "kind", "message"),
    [
        ("coats: 9", "paint", "`coats` must be less than or equal to 4"),
        ("coats: '2'", "paint", "`coats` must be a whole number, not the text"),
        ("coats: 3", "paint", "`coats`: three is unlucky"),
        ("coat: 1", "paint", "Unknown key 'coat'. Did you mean 'coats'"),
        ("coats: 1", "text", "`coats` is for paint stages, and this is a text stage"),
        ("voice: alto", "paint", "`voice` is for speech and talker stages"),
        ("model_stage: middle", "diffusion", "`model_stage` must be 'encoder'"),
    ],
)
def test_a_familys_keys_are_refused_with_their_line(toy, keys, kind, message):
    with pytest.raises(InputError, match=f"^a.yaml:3: {message}"):
        one(keys, kind)


def test_two_families_may_share_a_key(toy):
    stage = one("kind: diffusion\ntask_type: portrait", "glazed")
    assert provider_of(stage).package == "toy-family"
    with pytest.raises(InputError, match=r"a.yaml:4: `model_stage` is only for MiniMax-H3"):
        provider_of(one("kind: diffusion\nmodel_stage: encoder", "glazed"))


def test_a_required_key_is_asked_for(install_family):
    body = "from pydantic import BaseModel\nclass Keys(BaseModel):\n    canvas: str"
    references = {"stages": "{'paint': 'absent:x'}", "keys": "{'paint': f'{__name__}:Keys'}"}
    install_family("toy", family_source("toy", body, **references))
    assert one("canvas: linen", "paint").values["canvas"] == "linen"
    with pytest.raises(InputError, match=r"^a.yaml:2: `canvas` is missing"):
        one("", "paint")


@pytest.mark.parametrize("reference", ["'libvendor:Keys'", "'os:getcwd'"])
def test_broken_keys_do_not_stop_other_models(install_family, caplog, reference):
    install_family("toy", family_source("toy", keys=f"{{'text': {reference}}}"))
    assert one("max_num_seqs: 2").values["max_num_seqs"] == 2
    assert caplog.text.count("toy-family") == 1


def test_a_family_beats_a_backend_which_beats_our_own_stage(toy, vendor):
    def package(model, platform):
        return provider_of(one("kind: diffusion", model, on=platform)).package

    assert package("glazed", vendor) == package("glazed", "cpu") == "toy-family"
    assert package("stock", vendor) == "omni-vendor-plugin"
    assert package("stock", "cpu") == "omni-core"
    assert provider_of(one("kind: transcribe", "stock", on=vendor)).package == "omni-core"


def test_another_packages_entry_point_cannot_replace_our_stage(install_family):
    entry_points = "[omni.stages]\ntranscribe = absent:x\nshout = absent:y\n"
    install_family("toy", family_source("toy"), more_entry_points=entry_points)
    assert provider_of(one("", "transcribe")).package == "omni-core"
    assert provider_of(one("", "shout")).package == "toy-family"


def test_without_the_models_files_a_key_or_a_recipe_tells_the_family(toy):
    def packages(stage):
        return [provider.package for provider in possible_providers(stage, may_read_model=False)]

    assert packages(one("", "diffusion"))[-2:] == ["toy-family", "omni-core"]
    assert packages(one("glaze: true", "diffusion")) == ["toy-family"]
    (from_recipe,) = resolved(model="toy").stages
    assert [provider.package for provider in providers_to_check(from_recipe)] == ["toy-family"]


def test_a_familys_own_kind_and_diffusion_stage_both_plan(toy, capsys):
    provider = "make_stage, from the family 'toy' of toy-family"
    (stage,) = planned(capsys, "paint", "--platform", "cpu")
    assert (stage["kind"], stage["coats"], stage["provider"]) == ("paint", 2, provider)
    (stage,) = planned(capsys, "glazed", "--platform", "cpu")
    assert stage["provider"] == provider
    assert stage["memory"].startswith("not planned, since the family 'toy' loads this model")


def test_plan_shows_a_backends_stage_offload_and_kernels(vendor, checkpoint, capsys):
    model = checkpoint("stable_diffusion")
    (stage,) = planned(capsys, model, "--platform", "vendor")
    assert stage["provider"] == "VendorStage, from the backend 'vendor' of omni-vendor-plugin"
    assert stage["offload"] == "module"
    assert stage["sources"]["offload"] == "the platform's default: its device is small"
    assert stage["kernels"]["attention"] == ["vendor.fast", "vendor.slow", "reference"]
    assert (stage["kernels"]["vae_decode"], stage["vae_kernel"]) == (["reference"], "reference")
    assert main(["plan", str(model), "--platform", "vendor"]) == 0
    table = capsys.readouterr().out
    assert "attention      vendor.fast, then vendor.slow, then reference" in table
    assert stage["provider"] in table


def test_plan_gives_the_default_order_of_kernels_for_absent_hardware(checkpoint, capsys):
    assert main(["plan", str(checkpoint("ddpm")), "--platform", "npu"]) == 0
    assert "its default order is npu.fusion_attention" in capsys.readouterr().out
    assert main(["plan", str(checkpoint("ddpm")), "--platform", "npu", "--offload", "layers"]) == 2
    assert "Did you mean 'layer'" in capsys.readouterr().err
