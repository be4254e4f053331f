"""The `omni` command, as a real process."""

import re
import shutil
import signal
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core.cli import main
from omni_core.cli.generate import request_options
from omni_core.cli.parser import build_parser
from support import OMNI, omni, python
from support.hub import mock_hub, point_at

MODEL = "google/ddpm-cifar10-32"


def assert_refused(done, status, message):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert message in done.stderr
    assert done.stderr.startswith("omni: error: ")
    assert done.stderr.count("\n") == 1


def test_help_imports_no_heavy_library():
    output = python("""
import contextlib, sys
from omni_core.cli import main
for arguments in (["--help"], ["generate", "--help"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sys.modules.keys() & {"torch", "numpy", "diffusers", "PIL"})
""")
    assert "--allow-pickle" in output
    assert output.endswith("set()\n")


def test_real_weights_give_diffusers_own_pictures(tmp_path):
    flags = ["-n", 2, "--steps", 5, "--scheduler", "ddim", "--seed", 3, "--size", "32x32"]
    done = omni("generate", MODEL, *flags, "-o", "out/", "--explain", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    paths = done.stdout.split()
    assert paths == ["out/image-0003.png", "out/image-0004.png", "out/contact-sheet.png"]
    assert "5/5" in done.stderr
    assert "cpu.convolution: 490 calls" in done.stderr

    pipeline = diffusers.DDPMPipeline.from_pretrained(MODEL, use_safetensors=True)
    pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config)
    expected = pipeline(2, [torch.Generator().manual_seed(seed) for seed in (3, 4)], 5).images
    ours = [Image.open(tmp_path / path) for path in paths[:2]]
    assert np.abs(np.array(ours, dtype=int) - np.array(expected, dtype=int)).max() <= 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--platform", "cdua"], "Did you mean 'cuda'"),
        (["-o", "file/out/"], "Cannot write to file/out"),
        (["-o", "cat.doc"], "as .doc"),
        (["-n", "0"], "`n` must be"),
        (["--steps", "many"], "invalid int"),
        (["--size", "0x0"], "`width` must be"),
        (["--input", "absent.png"], "not a file"),
        (["--option", "eta"], "NAME=VALUE"),
        (["--lora", "style.safetensors"], "Cannot open the LoRA"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(tmp_path, arguments, message):
    (tmp_path / "file").touch()
    assert_refused(omni("generate", "./absent", *arguments, cwd=tmp_path), 2, message)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_options_keep_their_types():
    given = ["guess_mode=False", "enable_prompt_rewrite=false", "negative-prompt=1984", "eta=0.5"]
    arguments = build_parser().parse_args(["generate", "x", *(f"--option={o}" for o in given)])
    assert list(request_options(arguments).values())[-4:] == [False, False, "1984", 0.5]


def test_a_traceback_comes_only_when_asked_for(tmp_path):
    assert_refused(omni("generate", "x", cwd=tmp_path, OMNI_PLATFORM="tpu"), 2, "platform 'tpu'")
    assert "Traceback" in omni("generate", "x", "--debug", cwd=tmp_path, OMNI_PLATFORM="tpu").stderr


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


def test_an_unknown_model(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        done = omni("generate", "nobody/nothing", cwd=tmp_path, HF_ENDPOINT=endpoint)
        hub.shutdown()
    assert_refused(done, 2, "no such model")


@pytest.mark.parametrize(
    ("indexes", "wholes", "notice"),
    [
        ("", "", None),
        ("b", "", None),
        ("", "b", ""),
        ("b", "a", "revision aaaaaaa is used"),
    ],
    ids=["nothing", "only its index", "all of it", "all of an earlier revision"],
)
def test_without_a_network_only_a_cached_model_runs(
    checkpoint, tmp_path, monkeypatch, capsys, caplog, indexes, wholes, notice
):
    cached = tmp_path / "cache/models--some--model"
    for revision in indexes + wholes:
        left_out = shutil.ignore_patterns("unet", "scheduler") if revision in indexes else None
        shutil.copytree(checkpoint("ddpm"), cached / "snapshots" / (revision * 40), ignore=left_out)
        (cached / "refs").mkdir(exist_ok=True)
        (cached / "refs/main").write_text("b" * 40)
    monkeypatch.chdir(tmp_path)
    with mock_hub(monkeypatch, cached.parent), socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        status = main(["generate", "some/model", "--steps", "1", "-o", "one.png"])
    done = subprocess.CompletedProcess([], status, *capsys.readouterr())
    if notice is None:
        assert_refused(done, 1, "cannot be reached")
    else:
        assert done.stdout == "one.png\n", done.stderr
        assert notice in caplog.text


def test_ctrl_c_keeps_the_finished_pictures_and_nothing_else(checkpoint, tmp_path):
    command = [*OMNI, "generate", checkpoint("ddpm"), "-n", "1024", "--steps", "2", "-o", "."]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # CI may ignore it.
    ) as process:
        steps = (re.search(r"(\d+)/128", line) for line in process.stderr)
        next(step for step in steps if step and int(step[1]) > 2)  # The first batch is done.
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert rest.endswith("omni: interrupted\n")
    assert "Traceback" not in rest
    files = list(tmp_path.iterdir())
    assert 16 < len(files) < 1024
    for file in files:
        assert file.name.startswith(("image-", "contact-sheet"))
        Image.open(file).verify()
