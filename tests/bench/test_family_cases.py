"""The families' benchmarks watch functions by name, so a rename must not leave them behind."""

import pkgutil

import pytest

from omni_core.plugin.families import installed_families

SUITES = {
    family.record.name: (family, reference)
    for family in installed_families()
    for key, reference in family.record.benchmarks.items()
    if key.startswith("families/")
}
# The other families' functions belong to classes and modules, and need no loaded model.
WATCH_INSTANCES = {"minimax-h3", "omnivoice", "pi05"}


@pytest.mark.parametrize("name", SUITES)
def test_every_watched_function_exists(name, tmp_path, request):
    family, reference = SUITES[name]
    case = pkgutil.resolve_name(reference.replace(":SUITE", ":CASES"))[0]
    omni = None
    if name in WATCH_INSTANCES:
        family.load(family.record.seeded_checkpoint)(tmp_path)
        omni = case.open_omni(tmp_path, "cpu")
        request.addfinalizer(omni.close)
    watched = [*case.stock_calls(omni), *case.omni_callbacks(omni), *case.omni_blocks(omni)]
    assert watched
    assert [function for owner, function in watched if function not in dir(owner)] == []
