"""The deploy files in vLLM-Omni's own wheel, for the families that omni lists.

`ci/vllm-omni` downloads the wheel, and names the folder of those files.
"""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from omni_core import Omni
from omni_core.cli import main
from omni_core.families.pi05.seeded import save_pi05
from omni_core.plugin.families import installed_families
from support.speech import WHISPER

pytestmark = [pytest.mark.vllm_omni, pytest.mark.filterwarnings("ignore")]

VENDORS = ["cuda", "rocm", "npu", "xpu"]
PREFIXES = (
    *("cosmos3", "helios", "hidream", "minimax_h3", "fasth3", "omnivoice", "pi05", "wan"),
    *("qwen3_omni", "qwen2_5_omni", "qwen_image", "z_image", "flux", "ltx", "sd3", "stable"),
)
FAMILY_OF_FILE = {
    "cosmos3_omni": "cosmos3",
    "minimax_h3_disaggregated": "minimax-h3",
    "minimax_h3_disaggregated_turbo": "minimax-h3",
    "omnivoice": "omnivoice",
    "pi05": "pi05",
    "qwen2_5_omni": "qwen2.5-omni",
    "qwen3_omni_duplex": "qwen3-omni",
    "qwen3_omni_moe": "qwen3-omni",
    "qwen3_omni_moe_thinking": "qwen3-omni",
    "wan2_2_ti2v": "wan",
}
REFUSED_BY_NAME = {
    "cosmos3_policy_droid": "robot policy",
    "minimax_h3_disaggregated_nixl": "NixlConnector is not available",
    "minimax_h3_disaggregated_turbo_nixl": "NixlConnector is not available",
    "qwen3_omni_moe_mori_intranode": "MoriTransferEngineConnector is not available",
}


def path_of(name):
    return str(Path(os.environ["VLLM_OMNI_DEPLOY_FILES"], f"{name}.yaml"))


def family_of(name):
    return next(each for each in installed_families() if each.record.name == FAMILY_OF_FILE[name])


@pytest.fixture(scope="module")
def model_for(tmp_path_factory):
    @cache
    def save(name):
        folder, family = tmp_path_factory.mktemp(name), family_of(name)
        if name == "pi05":  # The file states the real model's resolution.
            return str(save_pi05(folder, side=224))
        return str(family.load(family.record.seeded_checkpoint)(folder))

    return save


def test_every_file_of_a_listed_family_is_covered():
    names = {path.stem for path in Path(path_of("any")).parent.glob("*.yaml")}
    assert {name for name in names if name.startswith(PREFIXES)} == {
        *FAMILY_OF_FILE,
        *REFUSED_BY_NAME,
    }


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("name", FAMILY_OF_FILE)
def test_a_file_lacks_nothing_but_its_model(name, vendor, model_for, capsys):
    def obstacles(*words):
        main(["plan", *words, "--platform", vendor, "--json"])
        return json.loads(capsys.readouterr().out)["cannot_run"]

    assert [line for line in obstacles(path_of(name)) if "has no `model`" not in line] == []
    model = model_for(name)
    capsys.readouterr()
    assert obstacles(model, "--deploy-config", path_of(name)) == []


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize(("name", "reason"), REFUSED_BY_NAME.items())
def test_a_file_that_needs_more_is_refused_by_that_name(name, reason, vendor, capsys):
    assert main(["plan", path_of(name), "--platform", vendor]) == 2
    assert reason in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", FAMILY_OF_FILE)
def test_a_file_runs_on_cpus(name, model_for, capsys):
    main(["plan", path_of(name), "--platform", "cuda", "--json"])
    stages = json.loads(capsys.readouterr().out)["stages"]
    # On a CPU, `devices` would name cores, of which there may be only two.
    overrides = {stage["stage_id"]: {"devices": None} for stage in stages}
    if name == "omnivoice":
        overrides[0]["transcribe_model"] = WHISPER
    if name.startswith("qwen") and 1 in overrides:  # A seeded Talker never stops.
        overrides[1]["default_sampling_params"] = {"max_tokens": 8}
    family = family_of(name)
    request = family.load(family.record.sample_request)()
    with Omni(model_for(name), deploy=path_of(name), stage_overrides=overrides) as omni:
        (result,) = omni.generate(request.prompt, input=request.input, **request.options)
    assert result.videos or result.audios or result.text or result.actions.size
