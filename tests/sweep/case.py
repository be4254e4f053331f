"""The record that says how to build one pipeline class, what to ask of it, and what to expect."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import diffusers
import numpy as np
import pytest
from PIL import Image

from sweep.parts import build, part_for

PROMPT = "a red cat sits on the old mat"
WIDTH, HEIGHT = 48, 32
_USUAL_OPTIONS = {"num_inference_steps": 2, "width": WIDTH, "height": HEIGHT}


def picture(seed=0, size=(WIDTH, HEIGHT), mode="RGB"):
    """Returns blobs of colour, which survive scaling as noise would not."""
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC).convert(mode)


def mask(size=(WIDTH, HEIGHT)):
    """Returns a mask that repaints the upper left of a picture."""
    image = Image.new("L", size)
    image.paste(255, (0, 0, size[0] * 3 // 4, size[1] * 3 // 4))
    return image


def clip(frames, seed=0, size=(WIDTH, HEIGHT)):
    return [picture(100 * seed + frame, size) for frame in range(frames)]


def fixed(value):
    """Returns a patch for a class, which overrules an attribute that its constructor sets."""
    return property(lambda _: value, lambda *_: None)


# The usual inputs, as arguments of `Case.variant`.
_STRENGTH = {"strength": 0.5, "num_inference_steps": 4}
_CONTROLLED = {**_STRENGTH, "control_image": picture(1)}
EDIT = {"input": picture(), "options": _STRENGTH}
INPAINT = {"input": picture(), "options": {**_STRENGTH, "mask_image": mask()}}
CONTROL = {"input": picture(), "input_name": "control_image"}
CONTROLLED_EDIT = {"input": picture(), "options": _CONTROLLED}
CONTROLLED_INPAINT = {"input": picture(), "options": {**_CONTROLLED, "mask_image": mask()}}


@dataclass(frozen=True)
class Case:
    """A Case is expected to match stock, unless it has `refused`, `stock_fails` or both."""

    name: str
    """The pipeline's class."""
    parts: Mapping[str, Any] | None = field(default_factory=dict)
    """The constructor's arguments: each a `Part`, a function of no arguments, or a plain value.
    Those that the class does not take are skipped, and required ones that are missing are chosen by
    their annotations. With None, the folder has only an index, which is enough to be refused."""
    prompt: str | None = PROMPT
    """It is given only if the pipeline has an argument `prompt`."""
    input: Any = None
    input_name: str = "image"
    """Stock's name for `input`."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Given to both, beside two steps and the usual size. None leaves one of those out."""
    stock: Mapping[str, Any] = field(default_factory=dict)
    """Stock's arguments, where they differ from omni's options. None leaves one out."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Given to `Omni`."""
    call: Callable[[Any, dict[str, Any]], Any] | None = None
    """Given stock and its arguments, returns its output, where a plain call is not how it is used.
    It may return a dict with one sample's `images`, `frames` or `audio`."""
    patches: Mapping[str, Any] = field(default_factory=dict)
    """Stand-ins for names in the pipeline's module, or for whole paths under `diffusers.`. Stock
    and omni both see them. Most shrink a working size that is fixed at about a megapixel."""
    unaffected_by: tuple[str, ...] = ()
    """The arguments that truly do not change stock's result, "seed" among them."""
    tolerance: int = 1
    """In levels of 255 for pixels, and thousandths of the peak for sound."""
    refused: str | None = None
    """Words of omni's error. The docs give them as the reason."""
    stock_fails: str | None = None
    """Words of the error with which stock itself fails to be built, saved, loaded or called."""
    unloadable: str | None = None
    """Words of the error with which stock fails to save or load its own folder. The pipeline is
    then given to `Omni` as an object."""
    note: str = ""
    """What the docs say of it, beside its verdict."""

    def variant(self, name, *, parts=(), options=(), stock=(), **changes):
        """Returns the case of a related class. Parts and arguments are added to this one's."""
        return replace(
            self,
            name=name,
            parts=None if parts is None else {**(self.parts or {}), **dict(parts)},
            options={**self.options, **dict(options)},
            stock={**self.stock, **dict(stock)},
            **changes,
        )

    @property
    def pipeline_class(self):
        return getattr(diffusers, self.name)

    @contextmanager
    def patched(self):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in self.patches.items():
                module = (
                    "" if name.startswith("diffusers.") else f"{self.pipeline_class.__module__}."
                )
                patch.setattr(module + name, value, raising=False)
            yield

    @property
    def parameters(self):
        """The names of the arguments of its call."""
        return inspect.signature(self.pipeline_class.__call__).parameters.keys()

    def load(self, folder):
        return self.pipeline_class.from_pretrained(folder)

    def build(self):
        """Returns the stock pipeline, with seeded weights."""
        arguments = {}
        for name, parameter in inspect.signature(self.pipeline_class).parameters.items():
            if name in self.parts:
                arguments[name] = build(self.parts[name], name)
            elif parameter.default is parameter.empty:
                arguments[name] = build(part_for(parameter), name)
        return self.pipeline_class(**arguments)

    def request(self):
        """Returns the keyword arguments of `Omni.generate`."""
        usual = {**_USUAL_OPTIONS, "prompt": self.prompt}
        usual = {name: value for name, value in usual.items() if name in self.parameters}
        return _without_none({**usual, "input": self.input, **self.options})

    def stock_arguments(self):
        arguments = self.request()
        arguments[self.input_name] = arguments.pop("input", arguments.get(self.input_name))
        return _without_none({**arguments, **self.stock})


def _without_none(values):
    return {name: value for name, value in values.items() if value is not None}
