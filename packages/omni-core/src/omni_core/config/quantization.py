"""Reads every spelling of quantization into one `Quantization` value. It needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any, Literal

from omni_core.config.table import SettingError
from omni_core.config.validation import Form, must_be
from omni_core.config.values import Frozen, agreed, read_mapping
from omni_core.plugin.errors import InputError, unknown

SPELLINGS = ("quantization", "diffusion_quantization_config")
METHODS = ("int8", "fp8", "int4")
DEFAULT = "default"
"""The prefix that stands for whatever no other prefix covers."""
MAIN = ""
"""In `Quantization.files`, it stands for a pipeline's denoiser, or a model that stands alone."""

_STORED_METHODS = ("gguf", "modelopt", "compressed-tensors", "nvfp4")
_EXAMPLE = '"int8", {"method": "fp8", "ignored_layers": ["to_out"]} or {"transformer": "int4"}'


@dataclass(frozen=True)
class Scheme:
    """A Scheme is a method, and the layers that it leaves alone."""

    method: str
    """One of `METHODS`, or on a stage that vLLM runs, one of vLLM's."""
    ignored_layers: tuple[str, ...] = ()

    def compact(self) -> str | dict[str, Any]:
        """Returns it as a deploy file would give it."""
        if not self.ignored_layers:
            return self.method
        return {"method": self.method, "ignored_layers": list(self.ignored_layers)}


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """A Quantization is the resolved setting. It has `main`, or `by_prefix` and `files`."""

    main: Scheme | None = None
    """The scheme of a pipeline's denoisers, or of a model that stands alone."""
    by_prefix: Mapping[str, Scheme | None] = field(default_factory=dict)
    """The scheme of the layers whose paths start so. None leaves them as they are."""
    files: Mapping[str, str] = field(default_factory=dict)
    """By component, a file of quantized weights that replace the checkpoint's own."""

    @property
    def on_load(self) -> "Quantization | None":
        """What remains to be quantized once the files are loaded, if anything does."""
        return replace(self, files={}) if self.schemes else None

    @property
    def schemes(self) -> list[Scheme]:
        """Every scheme that it names."""
        return [scheme for scheme in (self.main, *self.by_prefix.values()) if scheme is not None]

    def check_methods(self) -> None:
        """Refuses a method that omni itself does not have."""
        for scheme in self.schemes:
            if scheme.method.startswith(_STORED_METHODS):
                raise InputError(
                    f"omni does not quantize to {scheme.method!r}, but it loads a model that is "
                    "stored so. For that, leave `quantization` out, or name a file in it, as in "
                    '{"method": "gguf", "gguf_model": "owner/repository:Q4_K_M"}.'
                )
            if scheme.method not in METHODS:
                raise unknown("quantization method", scheme.method, METHODS)

    def compact(self) -> str | dict[str, Any]:
        """Returns it as a value of `quantization`."""
        if self.main is not None:
            return self.main.compact()
        if MAIN in self.files:
            return {"file": self.files[MAIN]}
        schemes = {prefix: scheme and scheme.compact() for prefix, scheme in self.by_prefix.items()}
        return schemes | {name: {"file": file} for name, file in self.files.items()}


class _SchemeForm(Form):
    method: str = must_be('a name such as "int8"', min_length=1)
    ignored_layers: list[str] | None = must_be("a list of layers' paths")
    # vLLM-Omni's examples state it. The other scheme, "static", would need calibration.
    activation_scheme: Literal["dynamic"] = "dynamic"


class _FileForm(Form):
    file: str | None = must_be("a file's path or its name on the hub", min_length=1)
    # These two are vLLM-Omni's spelling.
    method: Literal["gguf"] = "gguf"
    gguf_model: str | None = must_be("a file's path or its name on the hub", min_length=1)


def parse_quantization(values: Mapping[str, object]) -> Quantization | None:
    """Returns the quantization that any of `SPELLINGS` ask for. False and "none" ask for none."""
    parsed = {name: _parse(name, value) for name, value in values.items()}
    quantization: Quantization | None = agreed(parsed, *SPELLINGS)
    return quantization


def _parse(name: str, value: Any) -> Quantization | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = read_mapping(name, value, None, _EXAMPLE)
    if file := _parse_file(name, value):
        return Quantization(files=Frozen({MAIN: file}))
    if not isinstance(value, Mapping) or value.keys() & _SchemeForm.model_fields.keys():
        main = _parse_scheme(name, value)
        return None if main is None else Quantization(main=main)
    by_prefix, files = {}, {}
    for prefix, scheme in value.items():
        if not isinstance(prefix, str) or not prefix:
            raise SettingError(f"`{name}` names a component by text, not by {prefix!r}.", name)
        if file := _parse_file(name, scheme):
            files[prefix] = file
        else:
            by_prefix[prefix] = _parse_scheme(name, scheme)
    if not files and not any(by_prefix.values()):
        return None
    return Quantization(by_prefix=Frozen(by_prefix), files=Frozen(files))


def _parse_file(name: str, value: object) -> str | None:
    if not isinstance(value, Mapping) or not value.keys() & {"file", "gguf_model"}:
        return None
    given = {key: str(each) if isinstance(each, PurePath) else each for key, each in value.items()}
    form = _FileForm.parse(given, f"key beside a file in `{name}`:", "A quantized file's")
    if (form.file is None) == (form.gguf_model is None):
        raise SettingError(f"`{name}` takes one file, as `file` or as `gguf_model`.", name)
    return form.file or form.gguf_model


def _parse_scheme(name: str, value: object) -> Scheme | None:
    if value is None or value is False:
        return None
    if isinstance(value, str):
        value = {"method": value}
    mapping = read_mapping(name, value, None, _EXAMPLE)
    if "method" not in mapping:
        raise SettingError(f"`{name}` lacks a `method`. Write it like {_EXAMPLE}.", name)
    form = _SchemeForm.parse(mapping, f"key in `{name}`:", "A quantization's")
    return None if form.method == "none" else Scheme(form.method, tuple(form.ignored_layers or ()))
