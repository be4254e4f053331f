"""The commands and deploy files that the docs show. A release promises that they keep working."""

import json

import pytest
import yaml
from PIL import Image

from omni_core.cli import main
from omni_core.cli.parser import build_parser
from omni_core.config.deploy import documents
from support import docs, omni
from support.speech import heard, words

COMMANDS = [
    pytest.param(arguments, id=f"{page}: {' '.join(arguments)}")
    for page, script in docs.blocks("sh")
    for arguments in docs.commands(script)
]


@pytest.mark.parametrize("arguments", COMMANDS)
def test_each_command_has_flags_that_exist(arguments):
    assert build_parser().parse_args(arguments).command == arguments[0]


@pytest.mark.parametrize(("page", "text"), docs.blocks("yaml"), ids=lambda text: text[:24])
def test_each_deploy_file_is_read(page, text, tmp_path):
    """Some are only a part of a file, so they are read and checked but not planned."""
    (file := tmp_path / "deploy.yaml").write_text(text)
    chains, _ = documents.load(None, str(file))
    assert chains
    assert yaml.safe_load(text).keys() & {"stages", "platforms"}


def run_example(page, containing, folder):
    """Runs each command of a shell example as a process, and returns what the last one printed."""
    for arguments in docs.commands(docs.block("sh", page, containing)):
        done = omni(*arguments, cwd=folder)
        assert done.returncode == 0, done.stderr
    return done


def test_the_first_command_of_the_readme(tmp_path, new_interpreters):
    done = run_example("README.md", "ddpm-cifar10-32", tmp_path)
    sizes = sorted(Image.open(tmp_path / line).size for line in done.stdout.splitlines())
    assert len(sizes) == 17
    assert set(sizes[:16]) == {(32, 32)}
    assert "Kernel calls: cpu.convolution" in done.stderr


def test_the_readme_asks_aloud_and_is_answered(tmp_path):
    done = run_example("README.md", "answer.wav", tmp_path)
    *answer, path = done.stdout.splitlines()
    assert ("Paris" in answer[0], path) == (True, "answer.wav")
    assert "Heard: What is the capital of France?" in done.stderr
    assert "cpu.linear" in done.stderr
    assert "paris" in words(heard(tmp_path / path))


def test_speech_is_transcribed(tmp_path):
    done = run_example("docs/guides/speech.md", "-o question.wav", tmp_path)
    assert "capital of france" in done.stdout.lower()


def test_a_language_model_answers(tmp_path):
    done = run_example("docs/guides/run-a-model.md", "capital of France", tmp_path)
    assert "Paris" in done.stdout


def test_a_run_is_planned_and_explained(tmp_path):
    done = run_example("docs/guides/run-a-model.md", "--explain", tmp_path)
    assert "cpu.convolution" in done.stdout + done.stderr


def test_a_deploy_file_is_planned_for_another_machine(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/guides/build-a-pipeline.md"
    (tmp_path / "chat.yaml").write_text(docs.block("yaml", page, "version: 1"))
    plan, _ = docs.commands(docs.block("sh", page, "omni plan --deploy chat.yaml"))
    assert main(plan) == 0
    assert "enable_prefix_caching false" in " ".join(capsys.readouterr().out.split())


def test_the_deploy_file_for_gpus_is_planned_without_one(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = "docs/guides/deploy-on-a-gpu.md"
    (tmp_path / "video.yaml").write_text(docs.block("yaml", page, "pipeline: wan"))
    (plan,) = docs.commands(docs.block("sh", page, "omni plan"))
    assert main([*plan, "--json"]) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert (stage["dtype"], stage["num_replicas"]) == ("bfloat16", 2)
