"""Conformance passes a backend's right stage and defaults, and catches each planted fault."""

import json
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from omni_core.api import Audio, InputError, Picture, Stage, StageWrapper, Text
from omni_core.testing.subject import NotExercisedError, UnavailableError, open_subject
from omni_core.testing.suite import checks
from support import omni, plugin_source


class Right(StageWrapper):
    def __init__(self, setup):
        super().__init__(setup.stock())


class DeclaresAudio(Right):
    makes = Audio


class IgnoresTheSeed(Right):
    seeds = count()

    def run(self, request, emit):
        super().run(replace(request, seed=next(self.seeds)), emit)


class MakesOneSample(Right):
    def run(self, request, emit):
        super().run(replace(request, n=1), emit)


class SeedsSamplesItsOwnWay(Right):
    def run(self, request, emit):
        super().run(replace(request, seed=request.seed * 100), emit)


class AcceptsAnything(Right):
    def check(self, request):
        pass


class CrashesOnABadOption(Right):
    def check(self, request):
        try:
            super().check(request)
        except InputError:
            raise KeyError("option") from None


class IgnoresCancellation(Right):
    def run(self, request, emit):
        def emit_regardless(chunk):
            with suppress(Exception):
                emit(chunk)

        super().run(request, emit_regardless)


class StaysBusyAfterCancellation(Right):
    is_busy = False

    def run(self, request, emit):
        assert not self.is_busy, "the device is busy"
        self.is_busy = True
        super().run(request, emit)
        self.is_busy = False


class Mirrors(Right):
    def run(self, request, emit):
        def emit_mirrored(chunk):
            is_picture = isinstance(chunk, Picture)
            emit(replace(chunk, image=chunk.image.rotate(180)) if is_picture else chunk)

        super().run(request, emit_mirrored)


class NeverFinishes(Right):
    def run(self, request, emit):
        def emit_unfinished(chunk):
            emit(replace(chunk, finish_reason=None) if isinstance(chunk, Text) else chunk)

        super().run(request, emit_unfinished)


class ForgetsToTurnGradientsOff(Right):
    def run(self, request, emit):
        torch.nn.Linear(1, 1)(torch.ones(1)).numpy()
        super().run(request, emit)


@pytest.fixture
def run_check(install_plugin, monkeypatch):
    def run(name, factory=None, body="", timeout=600, **fields):
        monkeypatch.setitem(sys.modules, "toy_stage", SimpleNamespace(factory=factory))
        if factory is not None:
            fields["stages"] = repr({name.removeprefix("stage/"): "toy_stage:factory"})
        install_plugin("toy", plugin_source("toy", body, contract='"1.4"', **fields))
        (check,) = (check for check in checks("toy") if check.name == name)
        with open_subject("toy", None, timeout) as subject:
            return check.run(subject)

    return run


@pytest.mark.parametrize("kind", ["diffusion", "text"])
def test_a_right_stage_passes(run_check, kind):
    assert "agrees with omni's own stage" in run_check(f"stage/{kind}", Right)


@pytest.mark.parametrize(
    ("kind", "wrong", "complaint"),
    [
        ("diffusion", DeclaresAudio, "it declares that it makes Audio, but emitted Picture"),
        ("diffusion", IgnoresTheSeed, "the same seed again"),
        ("diffusion", MakesOneSample, r"for n=2 it made samples \[0\]"),
        ("diffusion", SeedsSamplesItsOwnWay, r"sample 1 is not what seed \+ 1 gives"),
        ("diffusion", AcceptsAnything, "a bad option: .* accepted a meaningless value"),
        ("diffusion", CrashesOnABadOption, "a bad option: .*KeyError"),
        ("diffusion", IgnoresCancellation, "cancellation: it went on emitting"),
        ("diffusion", StaysBusyAfterCancellation, "cancellation: the device is busy"),
        ("diffusion", Mirrors, "it disagrees with omni's own stage"),
        ("diffusion", ForgetsToTurnGradientsOff, "a good request: .*requires grad"),
        ("text", IgnoresTheSeed, "the same seed again"),
        ("text", NeverFinishes, "has no finish_reason"),
    ],
)
def test_a_planted_fault_is_caught(run_check, kind, wrong, complaint):
    with pytest.raises(AssertionError, match=complaint):
        run_check(f"stage/{kind}", wrong)


class Instant(Stage):
    """It takes no time, so that only a planted hang can miss a short deadline."""

    makes = Text
    options = ()

    def check(self, request):
        if request.n > 1:
            raise InputError("one at a time")

    def run(self, request, emit):
        emit(Text(sample=0, text="a", finish_reason="stop"))

    def close(self):
        pass


@pytest.mark.parametrize(
    ("method", "step"),
    [
        ("__init__", "loading"),
        ("check", "a good request"),
        ("run", "a good request"),
        ("explain", "its reports"),
        ("close", "closing"),
    ],
)
def test_a_stage_that_hangs_fails_at_the_step_that_hung(run_check, method, step):
    release = threading.Event()
    hanging = type("Hanging", (Instant,), {method: lambda *_: release.wait(60)})
    try:
        with pytest.raises(AssertionError, match=f"^{step}: it did not return within 2 s"):
            run_check("stage/text", lambda setup: hanging(), timeout=2)
    finally:
        release.set()


def test_the_command_reports_a_hang_shows_where_it_is_and_exits(install_plugin):
    body = """
def never_loads(setup):
    from concurrent.futures import ThreadPoolExecutor
    from threading import Event

    ThreadPoolExecutor().submit(Event().wait).result()  # A normal exit would wait for this thread.
"""
    stages = '{"text": __name__ + ":never_loads"}'
    install_plugin("toy", plugin_source("toy", body, contract='"1.4"', stages=stages))
    done = omni("conform", "toy", "--timeout", 2, "--json", "--debug")
    last = json.loads(done.stdout)["checks"][-1]
    assert (done.returncode, last["name"], last["status"]) == (1, "stage/text", "failed")
    assert "loading: it did not return within 2 s" in last["detail"]
    assert "in never_loads" in done.stderr


def test_a_stage_that_leaves_the_model_to_omni_is_not_exercised(run_check):
    with pytest.raises(NotExercisedError, match="--model"):
        run_check("stage/diffusion", lambda setup: setup.stock())


def test_a_kind_with_no_tiny_model_is_not_run(run_check):
    with pytest.raises(UnavailableError, match=r"no tiny speech model.* --model"):
        run_check("stage/speech", Right)


def check_default(run_check, key, value, reason="a test says so"):
    defaults = f"{{{key!r}: Default({value!r}, {reason!r})}}"
    body = "from omni_core.plugin import Default"
    return run_check("contract/defaults", body=body, defaults=defaults)


def test_a_default_for_any_stage_key_passes(run_check):
    assert check_default(run_check, "step_timeout", 60) == "step_timeout"


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("step_timout", 60, "step_timout"),
        ("step_timeout", "soon", "step_timeout"),
        ("dtype", "float7", "float7"),
        ("offload", "toy.absent", "toy.absent"),
        ("attention.diffusion", "toy.absent", "toy.absent"),
        ("max_num_seqs.txet", 4, "txet"),
        ("kernel_order", ["toy.absent"], "toy.absent"),
    ],
)
def test_a_wrong_default_is_caught(run_check, key, value, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_default(run_check, key, value)


def test_a_default_needs_a_reason(run_check):
    with pytest.raises(AssertionError, match="has no reason"):
        check_default(run_check, "dtype", "float32", reason="")
