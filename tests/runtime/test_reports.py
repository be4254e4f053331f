"""What a vendor is told: kernel calls, retired kernels, and which stage raised."""

import os
import sys
import traceback

import numpy as np
import openai
import pytest

from omni_core import Omni, explain
from omni_core.api import Audio
from omni_core.integrations.explain import kernel_calls, kernel_reports
from omni_core.mesh.serialization import decode, encode
from support import omni as command
from support import plugin_source
from support.runtime import BAD_LINEAR, WORKER, eventually, extras, on_both, say
from support.server import serving
from support.speech import WHISPER

HERE_AND_IN_A_WORKER = pytest.mark.parametrize("where", [{}, WORKER], ids=["here", "worker"])


def chat(server, prompt):
    messages = [{"role": "user", "content": prompt}]
    return server.client.chat.completions.create(model=server.model, messages=messages)


@on_both
def test_explain_names_each_stage_and_counts_each_call_once(start):
    with start({}) as earlier:
        say(earlier, "0:linear")  # Its call is in this process, but is not the next Omni's.
    omni = start({}, {}, WORKER)
    say(omni, "0:linear 1:linear 2:linear 2:linear 2:linear")
    assert sum(kernel_calls(omni).values()) == 5
    report = explain(omni)
    for stage in range(3):
        heading = f"Stage {stage} (words): Words, from the stage 'words' of scripted\n"
        assert heading in report
    assert report.count("It has said 5 words.") == 3
    assert report.count("Called by stages themselves") == 2
    assert (": 2 calls" in report, ": 3 calls" in report) == (True, True)


def test_explain_shows_the_backends_defaults_with_their_reasons(install_plugin, start):
    defaults = '{"max_num_seqs": Default(3, "it has three lanes")}'
    install_plugin(
        "toy", plugin_source("toy", "from omni_core.plugin import Default", defaults=defaults)
    )
    assert "max_num_seqs: 3 (the platform's default: it has three lanes)" in explain(
        start({"platform": "toy"})
    )


def test_explain_says_which_replica_is_not_running(start, tmp_path):
    omni = start({}, extras(broken_while=str(tmp_path / "broken")))
    (tmp_path / "broken").touch()
    omni._runtime.supervisors[1].replica.lose("a test says so")
    assert "Stage 1 (words) cannot report: it is not running" in explain(omni)
    assert "Stage 0 (words): Words" in explain(omni)


def test_every_rank_reports_the_calls_that_a_lone_process_makes(checkpoint):
    calls = []
    for settings in ({}, {"cfg_parallel_size": 2}):
        with Omni(checkpoint("stable_diffusion"), **settings) as omni:
            omni.generate("a", num_inference_steps=2)
            calls.append(kernel_calls(omni)["cpu.attention"])
            report = explain(omni)
            reports = kernel_reports(omni)
    assert decode(encode(reports)[0]) == reports, "an actor sends them as plain data"
    assert calls[1] == 2 * calls[0] > 0
    assert "Stage 0 (diffusion), rank 1: DiffusionStage" in report
    assert report.count("unet: platform cpu") == 2


def test_whispers_kernel_calls_are_counted():
    with Omni(WHISPER, language="en") as omni:
        noise = np.random.default_rng(0).normal(0, 0.1, (1, 16000)).astype(np.float32)
        omni.generate(input=Audio(sample=0, waveform=noise, sample_rate=16000), vad=False)
        assert kernel_calls(omni)["cpu.attention"] > 0
        assert "model: platform cpu" in explain(omni)


def test_retired_kernels_show_in_health_and_metrics(install_plugin, deploy_file):
    install_plugin("toy", plugin_source("toy", BAD_LINEAR))
    file = deploy_file({}, WORKER)
    path = os.pathsep.join(filter(None, sys.path))
    with serving("--deploy", file, "--platform", "toy", PYTHONPATH=path) as server:
        assert [stage["retired_kernels"] for stage in server.stages()] == [{}, {}]
        for stage in (1, 0):
            sample = f'omni_kernel_retired{{kernel="toy.linear",kind="words",stage="{stage}"}}'
            assert server.metric(sample) == 0
            chat(server, f"{stage}:linear")
            retired = eventually(lambda stage=stage: server.stages()[stage]["retired_kernels"])
            assert "ZeroDivisionError" in retired["toy.linear"]
            assert server.metric(sample) == 1
        assert server.http.get("/health").status_code == 200


@HERE_AND_IN_A_WORKER
def test_a_stages_key_error_names_the_stage_in_python(start, where):
    def shown(action):
        with pytest.raises(Exception, match="KeyError" if where else None) as raised:
            action()
        assert where or raised.type is KeyError
        return "".join(traceback.format_exception_only(raised.value)).lower()

    omni = start(where, where)
    assert "stage 1 (words)" in shown(lambda: omni.generate("1:lookup"))
    assert "stage 0 (words)" in shown(lambda: omni.generate("lookup"))
    assert "stage 1 (words)" in shown(lambda: start({}, where | extras(lacks_a_key=True)))


@HERE_AND_IN_A_WORKER
def test_a_stages_key_error_names_the_stage_on_the_command_line(deploy_file, where):
    path = os.pathsep.join(filter(None, sys.path))
    file = deploy_file({}, where)
    done = command("generate", "--deploy", file, "--prompt", "1:lookup", PYTHONPATH=path)
    assert done.returncode == 1
    assert "omni: error: Stage 1 (words) failed: KeyError: 'in run'" in done.stderr


def test_a_stages_key_error_names_the_stage_in_the_servers_log(deploy_file):
    with serving("--deploy", deploy_file({}, WORKER)) as server:
        for prompt, stage in (("0:lookup", 0), ("1:lookup", 1), ("lookup", 0)):
            earlier = len(server.log)
            with pytest.raises(openai.InternalServerError):
                chat(server, prompt)
            assert f"In stage {stage} (words)." in server.log[earlier:]
            assert "KeyError" in server.log[earlier:]
