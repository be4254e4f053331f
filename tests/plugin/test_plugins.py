"""Discovery and `omni doctor`, with real entry points."""

import json
from dataclasses import FrozenInstanceError, replace

import psutil
import pytest
import torch

from omni_core import explain, optimize
from omni_core.config.settings import resolve
from omni_core.kernels.platforms import open_platform
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.plugin import Default, InputError, OmniError
from omni_core.plugin.choice import choose, notices
from omni_core.plugin.discovery import discover
from support import made_up_host, omni, plugin_source, python

NVIDIA = {"/dev/nvidia0": ""}
ACCELERATOR = {"device_type": '"toy"'}


@pytest.fixture
def bare(tmp_path):
    return made_up_host(tmp_path / "bare")


def chosen(host, requested=None):
    return choose(discover(host), host, requested).name


def test_discovery_imports_no_torch_and_no_implementation():
    output = python("""
import sys
from omni_core.plugin import Host
from omni_core.plugin.discovery import discover
print([candidate.name for candidate in discover(Host()) if candidate.record])
print([name for name in sys.modules if name.endswith(("torch", "numpy", "_native", ".platform"))])
""")
    assert output.splitlines() == ["['cpu', 'cuda', 'npu', 'rocm', 'xpu', 'reference']", "[]"]


def test_a_record_is_frozen():
    with pytest.raises(FrozenInstanceError):
        REFERENCE.priority = 9
    with pytest.raises(TypeError):
        REFERENCE.defaults["dtype"] = None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import libvendor", "No module named 'libvendor'"),
        ("raise SystemExit('no licence')", "no licence"),
        ("BACKEND = 3", "is not an omni_core.plugin.Backend"),
        (plugin_source("other"), "its record is named 'other'"),
        (plugin_source("toy", probe="lambda host: 1 / 0"), "ZeroDivisionError"),
        (plugin_source("toy", probe="lambda host: True"), "not a Finding"),
        (plugin_source("toy", contract="1"), "not a string"),
        (plugin_source("toy", contract='"1.7"'), "contract 1.7, and this omni-core implements 1.5"),
        (plugin_source("toy", contract='"0.9"'), "contract 0.9, and this omni-core implements 1.5"),
        (plugin_source("toy", contract='"2.0"', new_field="1"), "contract 2.0, and this omni-core"),
    ],
    ids=lambda value: value.strip()[:24],
)
def test_a_broken_plugin_is_reported_and_fatal_only_if_requested(
    install_plugin, bare, source, cause
):
    install_plugin("toy", source)
    assert chosen(bare) == "cpu"
    (notice,) = notices(discover(bare), bare)
    assert cause in notice
    assert "omni-toy-plugin 3.1" in notice
    with pytest.raises(OmniError, match=f"omni-toy-plugin.*{cause}"):
        chosen(bare, "toy")


def test_a_broken_plugin_that_leaves_hardware_idle_is_an_error(install_plugin, tmp_path, bare):
    install_plugin("cuda", "import libvendor", package="a-second-cuda")
    host = made_up_host(tmp_path / "gpu", NVIDIA, torch="2.14.0")
    with pytest.raises(OmniError, match=r"same name.*--platform"):
        chosen(host)
    assert chosen(host, "cpu") == chosen(bare) == "cpu"


def test_hardware_without_its_torch_is_an_error_not_a_cpu_run(tmp_path):
    with pytest.raises(OmniError, match=r"torch is 2\.14\.0\+cpu.*CUDA build.*--platform"):
        chosen(made_up_host(tmp_path, NVIDIA, torch="2.14.0+cpu"))


def test_hardware_without_a_backend_gets_a_hint(tmp_path):
    host = made_up_host(tmp_path, NVIDIA)
    installed = [candidate for candidate in discover(host) if candidate.name != "cuda"]
    assert choose(installed, host, None).name == "cpu"
    assert "an NVIDIA GPU" in notices(installed, host)[0]
    with pytest.raises(InputError, match=r"Install `omni-core\[cuda\]`"):
        choose(installed, host, "cuda")


def test_any_accelerator_outranks_the_cpu_and_ties_are_errors(install_plugin, bare):
    install_plugin("one", plugin_source("one", priority="10", **ACCELERATOR))
    assert chosen(bare) == "one"
    install_plugin("two", plugin_source("two", priority="10", **ACCELERATOR))
    with pytest.raises(InputError, match=r"'one' and 'two'.*--platform"):
        chosen(bare)
    assert chosen(bare, "two") == "two"
    install_plugin("three", plugin_source("three", priority="11", **ACCELERATOR))
    assert chosen(bare) == "three"


FAILS = "def confirm(): raise OSError('the driver is too old')"


def test_an_accelerator_that_fails_in_the_worker_is_an_error(install_plugin):
    install_plugin("toy", plugin_source("toy", FAILS, priority="999", **ACCELERATOR))
    with pytest.raises(OmniError, match=r"omni-toy-plugin.*driver is too old.*--platform"):
        optimize(torch.nn.Linear(2, 2))
    assert "platform cpu" in explain(optimize(torch.nn.Linear(2, 2), platform="cpu"))


def test_a_cpu_backend_that_fails_gives_way_aloud(install_plugin, caplog, monkeypatch, bare):
    monkeypatch.setattr("omni_core.kernels.platforms.Host", lambda: bare)
    install_plugin("toy", plugin_source("toy", FAILS, priority="999"))
    assert open_platform(None).backend.name == "cpu"
    assert "driver is too old" in caplog.text


def test_settings_know_their_source(monkeypatch):
    defaults = {"dtype": Default("bfloat16", "it is fast"), "from_the_future": Default(1, "")}
    monkeypatch.setenv("OMNI_PLATFORM", "reference")
    settings = resolve({"dtype": None}, defaults)
    assert (settings.platform, settings.dtype) == ("reference", "bfloat16")
    assert settings.sources["platform"] == "OMNI_PLATFORM"
    assert "it is fast" in settings.sources["dtype"]
    settings = resolve({"platform": "cpu", "dtype": torch.float16}, defaults)
    assert replace(settings, sources={}) == type(settings)(platform="cpu", dtype="float16")
    with pytest.raises(InputError, match="Did you mean 'allow_pickle'"):
        resolve({"allow_pickel": True})
    with pytest.raises(InputError, match="must be true or false"):
        resolve({"allow_pickle": "false"})


WRONG = """
def kernels():
    import torch
    from omni_core.api import Kernel, Limits
    limits = Limits(dtypes={torch.float32}, features={"intervals"}, max_head_dim=64)
    return [Kernel(name="lazy", operator="attention", load=lambda: lambda call: call.value,
                   limits=limits, proven=%s)]
"""


def test_doctor_tells_the_sick_from_the_healthy(install_plugin):
    install_plugin("broken", "import libvendor")
    install_plugin("crash", plugin_source("crash", factory='lambda: __import__("os").abort()'))
    install_plugin("wrong", plugin_source("wrong", WRONG % True))
    install_plugin("retired", plugin_source("retired", WRONG % False))
    done = omni("doctor", "--json", "--platform", "cpu")
    report = json.loads(done.stdout)
    backends = {entry["name"]: entry for entry in report["backends"]}
    assert (done.returncode, report["selected"]) == (0, "cpu")
    assert "cpu.attention" in backends["cpu"]["self_test"]["detail"]
    assert backends["reference"]["available"]
    for name, cause in {
        "broken": "libvendor",
        "crash": "crashed (Aborted",
        "wrong": "lazy differed from the reference",
        "retired": "on first use it differed",
    }.items():
        assert (backends[name]["available"], backends[name]["version"]) == (False, "3.1")
        assert cause in backends[name]["reason"]
        assert f"omni-{name}-plugin" in backends[name]["remedy"]


def test_doctor_ends_a_self_test_at_its_deadline(install_plugin):
    install_plugin("hang", plugin_source("hang", factory='lambda: __import__("time").sleep(999)'))
    done = omni("--platform", "hang", "doctor", "--timeout", "0.5")
    assert done.returncode == 1
    assert "hang (omni-hang-plugin 3.1): not usable" in done.stdout
    assert "no answer in 0.5 s" in done.stdout
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not [c for c in commands if "omni_core.cli.self_test" in c and "hang" in c]
