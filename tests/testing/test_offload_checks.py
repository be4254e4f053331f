"""Conformance passes a right offload strategy, and catches each planted fault."""

from contextlib import nullcontext

import pytest

from omni_core.api import OffloadEstimate, OffloadStrategy
from omni_core.testing import offload
from omni_core.testing.subject import Subject, UnavailableError
from support.planted import planted


class Right(OffloadStrategy):
    """Keeps the weights aside, and puts them back before each call."""

    abilities = ("lora",)

    def install(self, components, platform):
        (model,) = components.values()
        self.aside = {weight: weight.data for weight in model.parameters()}
        self.hook = model.register_forward_pre_hook(lambda module, inputs: self.load())
        for weight in self.aside:
            weight.data = weight.data * 0

    def load(self):
        for weight, value in self.aside.items():
            weight.data = value

    def uninstall(self, components, platform):
        self.load()
        self.hook.remove()


class ForgetsAWeight(Right):
    def install(self, components, platform):
        super().install(components, platform)
        del self.aside[next(iter(self.aside))]


class WearsOut(Right):
    def load(self):
        super().load()
        self.aside = {weight: value * 0.9 for weight, value in self.aside.items()}


class LeavesItsHook(Right):
    abilities = ()

    def uninstall(self, components, platform):
        self.load()


class LosesTheWeights(Right):
    abilities = ()

    def uninstall(self, components, platform):
        self.hook.remove()
        for weight in self.aside:
            weight.data = weight.data * 0


class IgnoresNewWeights(Right):
    def changing_weights(self, components, platform):
        return nullcontext()


class ClaimsTooMuch(Right):
    abilities = ("loras",)


class TakesNoMemory(Right):
    def estimate(self, component, platform):
        return OffloadEstimate(0, 0)


class Refuses(Right):
    def refusal(self, components, platform):
        return "it knows another model"


def check(strategy):
    with planted() as selector:
        selector.platform.strategies["planted"] = strategy
        return offload.check("planted", Subject(selector.backend, selector))


def test_a_right_strategy_passes():
    assert check(Right) == "equal to resident, switches LoRAs, uninstalls"


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (ForgetsAWeight, "call 1: it differs"),
        (WearsOut, "call 2: it differs"),
        (IgnoresNewWeights, "with a LoRA: it differs"),
        (LeavesItsHook, "uninstall: it left a hook"),
        (LosesTheWeights, "uninstall: it did not restore"),
        (ClaimsTooMuch, r"\['loras'\] are not among lora, "),
        (TakesNoMemory, "its estimate is"),
    ],
)
def test_a_planted_fault_is_caught(wrong, complaint):
    with pytest.raises(AssertionError, match=f"^{complaint}"):
        check(wrong)


def test_a_strategy_cannot_pass_by_refusing():
    with pytest.raises(UnavailableError, match="it knows another model"):
        check(Refuses)
