"""Reads every spelling of quantization on load into one `Quantization` value. It needs no model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from omni_core.config.table import SettingError
from omni_core.config.validation import Form, must_be
from omni_core.config.values import Frozen, agreed, read_mapping
from omni_core.plugin.errors import unknown

SPELLINGS = ("quantization", "diffusion_quantization_config")
METHODS = ("int8", "fp8", "int4")
DEFAULT = "default"
"""The prefix that stands for whatever no other prefix covers."""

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
    """A Quantization is the resolved setting. It has either `main` or `by_prefix`."""

    main: Scheme | None = None
    """The scheme of a pipeline's denoisers, or of a model that stands alone."""
    by_prefix: Mapping[str, Scheme | None] = field(default_factory=dict)
    """The scheme of the layers whose paths start so. None leaves them as they are."""

    @property
    def schemes(self) -> list[Scheme]:
        """Every scheme that it names."""
        return [scheme for scheme in (self.main, *self.by_prefix.values()) if scheme is not None]

    def check_methods(self) -> None:
        """Refuses a method that omni itself does not have."""
        for scheme in self.schemes:
            if scheme.method not in METHODS:
                raise unknown("quantization method", scheme.method, METHODS)

    def compact(self) -> str | dict[str, Any]:
        """Returns it as a value of `quantization`."""
        if self.main is not None:
            return self.main.compact()
        return {prefix: scheme and scheme.compact() for prefix, scheme in self.by_prefix.items()}


class _SchemeForm(Form):
    method: str = must_be('a name such as "int8"', min_length=1)
    ignored_layers: list[str] | None = must_be("a list of layers' paths")
    # vLLM-Omni's examples state it. The other scheme, "static", would need calibration.
    activation_scheme: Literal["dynamic"] = "dynamic"


def parse_quantization(values: Mapping[str, object]) -> Quantization | None:
    """Returns the quantization that any of `SPELLINGS` ask for. False and "none" ask for none."""
    parsed = {name: _parse(name, value) for name, value in values.items()}
    quantization: Quantization | None = agreed(parsed, *SPELLINGS)
    return quantization


def _parse(name: str, value: Any) -> Quantization | None:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = read_mapping(name, value, None, _EXAMPLE)
    if not isinstance(value, Mapping) or value.keys() & _SchemeForm.model_fields.keys():
        main = _parse_scheme(name, value)
        return None if main is None else Quantization(main=main)
    by_prefix = {}
    for prefix, scheme in value.items():
        if not isinstance(prefix, str) or not prefix:
            raise SettingError(f"`{name}` names a component by text, not by {prefix!r}.", name)
        by_prefix[prefix] = _parse_scheme(name, scheme)
    return Quantization(by_prefix=Frozen(by_prefix)) if any(by_prefix.values()) else None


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
