"""Each of omni's families conforms, and each fault planted in the example family is caught."""

import shutil
import sys
from contextlib import suppress

import pytest

from omni_core.plugin.families import installed_families
from omni_core.testing.subject import NotExercisedError, open_subject
from omni_core.testing.suite import family_checks
from support import forget_platforms
from support.docs import ROOT

PACKAGE = "omni_example_family"


@pytest.mark.parametrize("name", [family.record.name for family in installed_families()])
def test_our_families_conform(name):
    with open_subject("cpu", None) as subject:
        for check in family_checks(name):
            with suppress(NotExercisedError):
                check.run(subject)


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Installs a copy of the example family, in which one piece of text is replaced."""

    def install(file, old, new):
        source = ROOT / "examples/omni-example-family/src" / PACKAGE
        copy = shutil.copytree(source, tmp_path / PACKAGE, ignore=lambda *_: ["__pycache__"])
        assert old in (copy / file).read_text()
        (copy / file).write_text((copy / file).read_text().replace(old, new))
        info = tmp_path / f"{PACKAGE}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text("Name: omni-example-family\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[omni.families]\nswirl = {PACKAGE}:SWIRL\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        forget_platforms()

    yield install
    for module in [name for name in sys.modules if name.startswith(PACKAGE)]:
        del sys.modules[module]
    forget_platforms()


@pytest.mark.parametrize(
    ("file", "old", "new", "name", "complaint"),
    [
        ("keys.py", "from pydantic", "import torch\nfrom pydantic", "record", "imports torch"),
        ("__init__.py", 'keys={"paint"', 'keys={"pain"', "record", "kind 'pain'"),
        ("__init__.py", ":PaintStage", ":Absent", "references", "cannot be imported"),
        ("__init__.py", ":PaintStage", ":grid", "references", "not a Stage class"),
        ("swirl.yaml", "supersampling: 2", "supersampling: 9", "recipes", "supersampling"),
        ("swirl.yaml", "# Swirl", "\n# Swirl", "recipes", "first line"),
        ("__init__.py", '== "swirl"', '== "whirl"', "recognition", "does not recognize its own"),
        ("__init__.py", "return []", 'return ["paint"]', "recognition", "the family claims it"),
        ("stage.py", ", generator=generator", "", "seeded", "the same seed again"),
        ("stage.py", "makes = Picture", "makes = Request", "seeded", "no kind of Chunk"),
        ("stage.py", "        PaintOptions.parse(request.options)\n", "", "seeded", "a bad option"),
    ],
)
def test_a_planted_fault_is_caught(plant, new_interpreters, file, old, new, name, complaint):
    plant(file, old, new)
    (check,) = (check for check in family_checks("swirl") if check.name.endswith(name))
    with open_subject("cpu", None) as subject, pytest.raises(Exception, match=complaint):
        check.run(subject)
