"""The list of families: it is whole, it needs nothing optional, and no release may shorten it."""

import json
import shutil
from pathlib import Path

import pytest

import releases
from lanes import ROOT
from omni_core.cli import main
from omni_core.cli.models import listing
from omni_core.config.deploy.documents import recipes
from omni_core.plugin import Host
from support import python

FAMILIES = {
    *("minimax-h3", "fasth3", "wan", "qwen-image", "z-image", "cosmos3"),
    *("qwen3-omni", "qwen2.5-omni", "omnivoice", "pi05", "voice-chat"),
}
CORE = ROOT / "packages/omni-core"
OPTIONAL = ("torchvision", "cosmos_guardrail", "omnivoice", "piper", "vllm")


def test_every_recipe_is_listed_with_a_summary_a_page_and_a_row():
    listed, table = (
        listing(Host(distributions={})),
        (ROOT / "docs/reference/models/README.md").read_text(),
    )
    extras = releases._project(CORE)["optional-dependencies"]
    assert {family["name"] for family in listed} >= FAMILIES
    assert sorted(own["name"] for family in listed for own in family["recipes"]) == sorted(
        recipes()
    )
    for family in listed:
        page = (ROOT / f"docs/reference/models/{family['name']}.md").read_text()
        assert f"({family['name']}.md)" in table
        for recipe in family["recipes"]:
            assert recipes()[recipe["name"]].read_text().startswith(f"# {recipe['summary']}\n")
            assert recipe["name"] in page
            assert f"`{recipe['name']}`" in table
            assert recipe["missing_extras"] == recipe["extras"]
            assert set(recipe["extras"]) <= extras.keys()


def test_the_command_names_a_missing_extra(monkeypatch, capsys):
    monkeypatch.setattr(Host, "version", lambda self, name: "1" if name == "torchvision" else None)
    assert main(["models"]) == 0
    text = capsys.readouterr().out
    assert "Wan-AI/Wan2.2-T2V-A14B-Diffusers" in text
    assert "omni-core[cosmos]" in text
    assert "vision]" not in text


def test_listing_and_planning_need_no_network_and_nothing_optional(tmp_path):
    source = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL!r}))
from omni_core.cli import main
assert main(["models", "--json"]) == 0
assert not sys.modules.keys() & {{"torch", "numpy", "diffusers", "transformers", "huggingface_hub"}}
for name in {list(recipes())!r}:
    for platform in ("cpu", "cuda", "rocm", "npu", "xpu"):
        print("====")
        main(["plan", name, "--platform", platform, "--json"])
"""
    output = python(source, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    listed, *plans = map(json.loads, output.split("===="))
    assert {family["name"] for family in listed["families"]} >= FAMILIES
    assert not any(plan["cannot_run"] for plan in plans)
    on_cpu, on_cuda = (plan["stages"][0] for plan in plans[5 * list(recipes()).index("wan") :][:2])
    assert on_cpu["step_timeout"] > on_cuda["step_timeout"]
    assert "not planned" in on_cuda["memory"]


@pytest.mark.parametrize(
    ("removed", "renamed", "lost"),
    [
        ([], None, []),
        (["wan-i2v"], None, ["recipe wan-i2v"]),
        (["z-image"], None, ["recipe z-image"]),
        ([], "cosmos3", ["family cosmos3"]),
    ],
)
def test_ci_notices_a_lost_family_or_recipe(tmp_path, removed, renamed, lost):
    inside = Path("src/omni_core/families")
    folder = shutil.copytree(CORE / inside, tmp_path / inside)
    shutil.copy(CORE / "pyproject.toml", tmp_path)
    for name in removed:
        next(folder.glob(f"*/{name}.yaml")).unlink()
    project = tmp_path / "pyproject.toml"
    project.write_text(project.read_text().replace(f"\n{renamed} = ", "\nother = "))
    faults = list(releases.lost_models(CORE, tmp_path))
    assert len(faults) == len(lost)
    assert all(f" {name}," in fault for name, fault in zip(lost, faults, strict=True))
    if not renamed:  # One that is added is no fault.
        assert not list(releases.lost_models(tmp_path, CORE))
