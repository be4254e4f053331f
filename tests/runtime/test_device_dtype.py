"""The dtype follows the device wherever a stage runs. The device is made up, and is the CPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from omni_core import Omni, explain, optimize
from omni_core.api import InputError, OmniError
from omni_core.cli import main
from omni_core.cli.self_test import self_test
from omni_core.config.keys import warn_once
from omni_core.families.stable_diffusion.seeded import sdxl
from omni_core.kernels.platforms import open_platform
from omni_core.runtime.device_dtype import fit_dtype
from omni_core.runtime.executors.ranks import RanksExecutor
from omni_core.stages.text.vllm_arguments import engine_arguments
from omni_core.testing import seeded
from omni_core.testing.subject import open_subject, record_of
from support import forget_platforms, tiny
from support.deploy import one

# TOY_CHIP is "new", "old" for one that emulates bfloat16, or "oldest" for one that refuses it.
TOY = """
import os
from omni_core.plugin import Backend, Default, Finding, InputError

def factory():
    import torch
    from omni_core.api import Platform

    chip = os.environ["TOY_CHIP"]

    class Toy(Platform):
        device_type = "cpu"

        def default_dtype(self):
            return None if chip == "new" else Default("float16", f"the {chip} chip needs it")

        def check_dtype(self, dtype):
            if dtype == torch.bfloat16 and chip == "oldest":
                raise InputError("The oldest chip has no bfloat16.")
            return "It is emulated." if dtype == torch.bfloat16 and chip == "old" else None

    return Toy()

BACKEND = Backend(
    name="toy", contract="1.5", device_type=os.environ.get("TOY_TYPE", "cpu"), priority=999,
    probe=lambda host: Finding(present=True, reason="a test says so"), factory=factory,
    defaults={"dtype": Default("bfloat16", "most chips have it")},
)
"""
REASON = "the platform's default: the old chip needs it"


@pytest.fixture(autouse=True)
def _old_chip(install_plugin, monkeypatch, tmp_path):
    monkeypatch.setenv("TOY_CHIP", "old")
    monkeypatch.chdir(tmp_path)
    install_plugin("toy", TOY)
    warn_once.cache_clear()


def dtype_of(omni):
    return omni.status()["stages"][0]["effective"]["dtype"]


def test_a_stage_gets_its_devices_dtype_and_the_user_hears_why(checkpoint, caplog):
    with Omni(checkpoint("llama")) as omni:
        assert dtype_of(omni) == "float16"
        assert f"dtype: float16 ({REASON})" in explain(omni)
    assert caplog.text.count("the old chip needs it. Some models overflow") == 1


def test_a_worker_follows_its_own_device_and_not_the_drivers(checkpoint):
    with Omni(checkpoint("llama"), env={"TOY_CHIP": "new"}) as omni:
        assert dtype_of(omni) == "bfloat16"
        report = explain(omni)
    assert "dtype: bfloat16 (the platform's default: most chips have it)" in report
    assert REASON not in report


def test_vllm_is_given_the_dtype_of_a_node_whose_driver_has_no_device():
    selector = open_platform("toy")
    config = one("engine: vllm", on=record_of("toy"))
    assert config.values["dtype"] == "bfloat16"
    assert engine_arguments(fit_dtype(config, selector).values, Path())["dtype"] == "float16"


def test_bfloat16_that_was_asked_for_is_honoured_aloud_or_refused(checkpoint, caplog, monkeypatch):
    with Omni(checkpoint("llama"), dtype="bfloat16") as omni:
        assert dtype_of(omni) == "bfloat16"
    assert [record.message for record in caplog.records] == ["It is emulated."]
    monkeypatch.setenv("TOY_CHIP", "oldest")
    forget_platforms()
    with pytest.raises(InputError, match="The oldest chip has no bfloat16"):
        Omni(checkpoint("llama"), dtype="bfloat16")


def test_a_model_that_overflows_in_float16_is_refused(tmp_path):
    folder = tiny.save_text_model(tmp_path / "model")
    tiny.edit_tensors(
        folder / "model.safetensors",
        lambda tensors: {name: x * 100 if "mlp" in name else x for name, x in tensors.items()},
    )
    with pytest.raises(OmniError, match=r"NaNs.*--dtype float32"), Omni(folder) as omni:
        omni.generate("abc", max_tokens=2)
    with Omni(folder, dtype="float32") as omni:
        omni.generate("abc", max_tokens=2)


def test_a_vae_that_overflows_in_float16_is_widened_as_its_makers_ask(tmp_path):
    def overflowing(size):
        pipeline = sdxl(size)
        pipeline.vae.decoder.conv_in.weight *= 3e5  # As SDXL's real VAE has `force_upcast` for.
        return pipeline

    seeded.save_pipeline(overflowing, tmp_path)
    request = {"seed": 0, "width": 32, "height": 32, "num_inference_steps": 1}
    with Omni(tmp_path) as omni:
        assert dtype_of(omni) == "float16"
        assert len(omni.generate("a cat", **request)[0].images[0].getcolors(1024)) > 100
    tiny.edit_json(tmp_path / "vae/config.json", force_upcast=False)
    with Omni(tmp_path) as omni, pytest.raises(OmniError, match=r"NaNs.*--dtype float32"):
        omni.generate("a cat", **request)


def test_optimize_keeps_the_models_dtype_and_warns(caplog):
    optimize(torch.nn.Linear(2, 2).half())
    assert not caplog.records
    assert optimize(torch.nn.Linear(2, 2).bfloat16()).weight.dtype == torch.bfloat16
    assert "It is emulated." in caplog.text


def test_plan_shows_the_dtype_with_its_reason(checkpoint, capsys, monkeypatch):
    monkeypatch.setenv("TOY_TYPE", "toy")
    assert main(["plan", str(checkpoint("llama")), "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert (stage["dtype"], stage["sources"]["dtype"]) == ("float16", REASON)


def test_doctor_and_conformance_use_it():
    assert "the default dtype is float16: the old chip needs it" in self_test("toy")
    with open_subject("toy", None) as subject:
        assert subject.dtype == torch.float16


def test_ranks_whose_devices_default_to_different_dtypes_are_refused():
    def rank(dtype):
        return SimpleNamespace(pid=1, start=lambda: SimpleNamespace(effective={"dtype": dtype}))

    executor = RanksExecutor.__new__(RanksExecutor)
    executor.ranks = [rank("float16"), rank("bfloat16")]
    with pytest.raises(InputError, match=r"bfloat16 and float16\. Give the stage a `dtype`"):
        executor.start()
