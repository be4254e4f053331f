"""Finding the installed families, with real entry points."""

import ast
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from pydantic import BaseModel

import omni_core.plugin
from omni_core.api import Stage
from omni_core.plugin import Family
from omni_core.plugin.families import (
    family_table,
    installed_families,
    installed_recipes,
    installed_topologies,
)
from support.deploy import family_source, installing_families

OURS = [family for family in installed_families() if family.package == "omni-core"]


@pytest.fixture
def install_family(tmp_path, monkeypatch):
    yield from installing_families(tmp_path, monkeypatch)


def packages_by_name():
    return {family.record.name: family.package for family in installed_families()}


def test_a_family_brings_its_recipes_topologies_and_tables(install_family):
    source = family_source(
        "toy",
        "PLANS = {'ToyPipeline': 1}",
        recipes="[Recipe(HERE / 'toy.yaml')]",
        topologies="{'toy_pair': ['text', 'speech']}",
        cfg_plans="f'{__name__}:PLANS'",
    )
    install_family("toy", source, files={"toy.yaml": "stages: []"})
    assert packages_by_name()["toy"] == "toy-family"
    assert installed_recipes()["toy"].path.read_text() == "stages: []"
    assert installed_topologies()["toy_pair"] == [{"kind": "text"}, {"kind": "speech"}]
    assert family_table("cfg_plans")["ToyPipeline"] == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import libvendor", "No module named 'libvendor'"),
        ("raise SystemExit('no licence')", "no licence"),
        ("FAMILY = 3", "is not an omni_core.plugin.Family"),
        (family_source("other"), "its record is named 'other'"),
        (family_source("toy", recipes="[Recipe(HERE / 'absent.yaml')]"), "absent.yaml is missing"),
        (family_source("toy", recipes="[Recipe(HERE / 'wan.yaml')]"), "also has a recipe named"),
        (family_source("toy", topologies="{'qwen2_5_omni': ['text']}"), "also has a pipeline"),
        (family_source("toy", contract="'1.99'", new_field="1"), "1.99, and this omni-core"),
        (family_source("toy", contract="'0.1'"), "upgrade the plugin"),
    ],
    ids=["import", "exit", "type", "name", "recipe", "clash", "topology", "too new", "too old"],
)
def test_a_broken_family_is_left_out_with_a_warning(install_family, caplog, source, cause):
    install_family("toy", source, files={"wan.yaml": "stages: []"})
    assert "toy" not in packages_by_name()
    assert packages_by_name().keys() >= {family.record.name for family in OURS}
    assert cause in caplog.text
    assert "uninstall toy-family" in caplog.text


def test_another_package_cannot_take_the_name_of_one_of_ours(install_family, caplog):
    install_family("wan", family_source("wan"))
    assert packages_by_name()["wan"] == "omni-core"
    assert "omni-core has a family of the same name" in caplog.text


@pytest.mark.parametrize("name", ["acme", "zeta"])
def test_another_package_cannot_replace_an_entry_of_ours(install_family, caplog, name):
    body = "PLANS = {'WanTransformer3DModel': 'theirs'}"
    install_family(name, family_source(name, body, ulysses_plans="f'{__name__}:PLANS'"))
    assert family_table("ulysses_plans")["WanTransformer3DModel"] != "theirs"
    assert f"of the family {name!r} is not used" in caplog.text


def test_a_table_that_cannot_be_imported_leaves_the_others(install_family, caplog):
    ours = dict(family_table("cfg_plans"))
    install_family("toy", family_source("toy", cfg_plans="'libvendor:PLANS'"))
    assert ours
    assert family_table("cfg_plans") == ours
    assert "The family 'toy', of the package toy-family, cannot be imported" in caplog.text


@pytest.mark.parametrize("family", OURS, ids=lambda family: family.record.name)
def test_every_reference_of_our_families_resolves(family):
    record = family.record
    for reference in record.stages.values():
        assert issubclass(family.load(reference), Stage)
    for kind, reference in record.keys.items():
        assert kind in record.stages
        assert issubclass(family.load(reference), BaseModel)
    for reference in record.benchmarks.values():
        assert family.load(reference) is not None
    for declared in fields(Family):
        reference = getattr(record, declared.name)
        if declared.type == str | None and reference is not None:
            assert family.load(reference) is not None


def test_plugin_imports_only_itself_and_the_standard_library():
    imported = set()
    for path in Path(omni_core.plugin.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
            elif isinstance(node, ast.Constant) and str(node.value).startswith("omni_core."):
                imported.add(node.value)  # A reference, which would be imported later.
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert foreign
    assert all(name.startswith("omni_core.plugin") for name in foreign), foreign
