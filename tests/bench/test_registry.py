"""The documented suites exist, and any family can add a suite or a workload."""

import json

import pytest

from omni_core.bench import registry
from omni_core.bench.suite import Suite, interleave
from omni_core.cli import bench
from omni_core.cli.parser import build_parser
from omni_core.plugin import Family, InputError, OmniError
from omni_core.plugin.families import InstalledFamily

GROUPS = {
    "all": "unet-8 unet-1 vae wan attention",
    "unet": "unet-8 unet-1",
    "blocks": "blocks",
    "sd-unet": "sd-unet",
    "host-time": "host-time",
    "device": "device-attention device-spans device-operators device-vae device-offload "
    "device-linear device-blocks device-text device-vsa",
    "vsa": "vsa",
    "gguf": "gguf-135m gguf-1.6b",
    "accuracy": "accuracy",
    "embeddings": "embeddings",
    "memory": "offload tiling tiling-large plan",
    "pipelines": "text structured voice batching joining hand-off",
    "speech": "speech-short-base speech-short-small speech-long-base speech-long-small "
    "speech-accuracy-base speech-accuracy-small",
    "speech-long": "speech-long-base speech-long-small",
    "serving": "served crowd soak",
    "scaling": "replicas routing streams ulysses allgather ray ray-streams",
    "families": "family-z-image family-cosmos3 family-minimax-h3 family-qwen-omni "
    "family-omnivoice family-pi05 family-ltx-2 family-helios family-hidream "
    "family-cosmos3-edge",
}
NEED_WORKLOADS = {
    "blocks",
    "offload",
    "device-offload",
    "device-blocks",
    "host-time",
    "allgather",
    "ulysses",
    "tiling",
    "tiling-large",
    "plan",
}


def toy_results(run):
    for error in run.workloads:
        yield {"title": "A", "contenders": {"omni": {"error": error}}}


TOY = Suite(run=toy_results, table=lambda result: result["title"])
EXACT = 0.0
WRONG = 0.5


@pytest.fixture
def run_toys(monkeypatch):
    """Runs the group "toys", to whose one suite a family contributes each of these names."""

    def run(*names, flags=()):
        families = []
        for name in names:
            benchmarks = {"toys/toy": f"{__name__}:{name}"}
            record = Family(name=name, contract="1.4", title=name, benchmarks=benchmarks)
            families.append(InstalledFamily(record, "toy-family"))
        monkeypatch.setattr(registry, "installed_families", lambda: families)
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
        return bench.run(build_parser().parse_args(["bench", "toys", "--debug", "--json", *flags]))

    return run


@pytest.mark.parametrize("group", GROUPS)
def test_each_group_has_its_documented_suites(group):
    entries = registry.select_suites(group)
    assert {entry.name for entry in entries} == set(GROUPS[group].split())
    for entry in entries:
        assert [other.name for other in registry.select_suites(entry.name)] == [entry.name]
        _, workloads = entry.load()
        assert bool(workloads) == (entry.name in NEED_WORKLOADS)


def test_an_unknown_suite_is_refused():
    with pytest.raises(InputError, match="Did you mean 'family-z-image'"):
        registry.select_suites("family-z-imago")


def test_a_benchmark_needs_a_group():
    with pytest.raises(ValueError, match="GROUP/SUITE"):
        Family(name="toy", contract="1.4", title="Toy", benchmarks={"toy": "toy:SUITE"})


def test_families_add_a_suite_and_its_workloads(run_toys, capsys):
    assert run_toys("TOY", "EXACT", "EXACT") == 0
    assert list(json.loads(capsys.readouterr().out)["cases"]) == ["toy: A", "toy: A (again)"]
    with pytest.raises(OmniError, match="its time is void"):
        run_toys("TOY", "WRONG")
    with pytest.raises(InputError, match="fixed peers"):
        run_toys("TOY", "EXACT", flags=["--peers", "none"])


@pytest.mark.parametrize("names", [("EXACT",), ("TOY", "TOY")])
def test_a_name_needs_exactly_one_suite(run_toys, names):
    with pytest.raises(OmniError, match="needs exactly one"):
        run_toys(*names)


def test_the_contenders_rotate():
    positions = iter(range(6)).__next__
    samples = interleave(dict.fromkeys("abc", positions), rounds=2)
    assert samples == {"a": [2, 4], "b": [0, 5], "c": [1, 3]}
