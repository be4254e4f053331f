"""Declares a diffusers pipeline's own arguments as options, from the signature of its `__call__`.

An argument's annotation says which values it takes. It cannot say that an `int` counts steps, or
that a `str` names a file, so those facts come from diffusers' naming conventions. A name can only
narrow what the annotation allows.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import lru_cache, partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, create_model

from omni_core.options.diffusion import MAX_SERVED_TOKENS, DiffusionOptions
from omni_core.options.http import (
    MAX_SERVED_NUMBER,
    HttpRule,
    Quantity,
    ServerRange,
    UploadKind,
    ValueForm,
    http_rule_of,
    members_of,
)
from omni_core.options.media_arguments import is_sound_argument, is_video_argument
from omni_core.options.model import option
from omni_core.plugin import InputError

_NAMES_OF_OBJECTS = re.compile(r"callback|_kwargs$|embeds|(^|_)latents$")
_NAMES_OF_OPERATOR_SWITCHES = re.compile(r"safety|^output($|_type|_latent|_uncertainty)")
_NAMES_OF_FILES = re.compile(r"(^|_)(image|video|audio|mask|frame|font|path|file|url|dir)s?(_|$)")
_NAMES_OF_TOKEN_COUNTS = re.compile(r"max_\w*(length|tokens)$")
_NAMES_OF_QUANTITIES: Mapping[Quantity, re.Pattern[str]] = {
    "side": re.compile(r"resolution$|_(width|height)$|image_size$"),
    "seconds": re.compile(r"seconds|duration$|_s$"),
    "steps": re.compile(r"(^|_)steps(_|$)"),
    "frames": re.compile(r"(^|_)frames(_|$)|(video|frame)_length$"),
    "pixels": re.compile(r"_area$"),
    "samples": re.compile(r"_per_prompt$|^(layers|ensemble_size|prompt_reps)$"),
    "schedule": re.compile(r"timesteps|sigmas|schedule"),
}


@lru_cache(maxsize=64)
def options_from_signature(
    call: Callable[..., Any], reserved: Collection[str] = frozenset()
) -> type[DiffusionOptions]:
    """Returns the common diffusion options, with one more for each other argument of `call`.

    Args:
        call: A pipeline class's `__call__`.
        reserved: The arguments that the stage sets, which are therefore not options.
    """
    try:
        annotations = get_type_hints(inspect.unwrap(call))
    except (NameError, TypeError, AttributeError, SyntaxError):  # Some names are never imported.
        annotations = {}
    fields: dict[str, Any] = {}
    parameters = inspect.signature(call).parameters
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_variadic or name == "self" or name in reserved or name in DiffusionOptions.declared():
            continue
        annotation = annotations.get(name, parameter.annotation)
        rule = rule_for_argument(name, annotation)
        if upload := _media_upload(name, parameters):
            annotation, rule = Any, HttpRule(upload=upload)
        # The prefix keeps a name such as `_auto_resize` or `copy` from clashing with pydantic's.
        fields[f"argument_{name}"] = (
            Annotated[Any, AfterValidator(partial(_refuse_stray_text, name, annotation))],
            option("An argument of the pipeline", rule, alias=name),
        )
    return create_model("PipelineOptions", __base__=DiffusionOptions, **fields)


def rule_for_argument(name: str, annotation: Any = Any) -> HttpRule:
    """Returns what a client may send for a pipeline's argument.

    With no annotation, this also serves for the options of a stage that declares only their names.
    """
    if name in DiffusionOptions.declared():
        return http_rule_of(DiffusionOptions.declared()[name])
    if name == "references":
        return HttpRule(upload="files")
    forms = _plain_forms(annotation)
    if name.endswith("_image") and forms != {"numbers"}:
        return HttpRule(upload="image")
    if _NAMES_OF_OBJECTS.search(name) or _NAMES_OF_OPERATOR_SWITCHES.search(name):
        return HttpRule()
    quantity = _quantity_named_by(name)
    counts_tokens = _NAMES_OF_TOKEN_COUNTS.search(name)
    # A schedule's limit is on its length, so its numbers still need a range.
    is_amount = quantity not in (None, "schedule")
    if is_amount or counts_tokens or _NAMES_OF_FILES.search(name):
        forms.discard("text")
    largest = MAX_SERVED_TOKENS if counts_tokens else MAX_SERVED_NUMBER
    return HttpRule(
        forms=frozenset(forms),
        counts=quantity,
        range=None if is_amount else ServerRange(-largest, largest),
    )


def _media_upload(name: str, names: Collection[str]) -> UploadKind | None:
    """Returns what a client uploads for an argument that takes a video, a sound or pictures."""
    if is_video_argument(name, names):
        return "video"
    if is_sound_argument(name):
        return "audio"
    return "images" if name == "reference_images" else None


def _quantity_named_by(name: str) -> Quantity | None:
    for quantity, pattern in _NAMES_OF_QUANTITIES.items():
        if pattern.search(name):
            return quantity
    return None


def _is_untyped(annotation: Any) -> bool:
    """Returns whether an annotation says nothing, as one that stayed a string does."""
    return isinstance(annotation, str) or annotation in (Any, inspect.Parameter.empty)


def _plain_forms(annotation: Any) -> set[ValueForm]:
    """Returns whether an argument takes text, numbers, both or neither."""
    if _is_untyped(annotation):
        return {"text", "numbers"}
    forms: set[ValueForm] = set()
    for member in members_of(annotation):
        container = get_origin(member)
        if member in (bool, int, float, list, tuple):
            forms.add("numbers")
        elif isinstance(container, type) and issubclass(container, Mapping):
            continue
        elif isinstance(container, type) and issubclass(container, Iterable):
            for item in get_args(member):
                forms |= _plain_forms(item)
        elif isinstance(member, type) and issubclass(member, str):
            forms.add("text")
    return forms


def _refuse_stray_text(name: str, annotation: Any, value: object) -> object:
    """Refuses text, such as a mistyped `--option`, for an argument that takes none.

    Other values are left to the pipeline, since its annotations are often narrower than the truth.
    """
    if not isinstance(value, str) or name.endswith("_image"):  # That text is a picture's path.
        return value
    if annotation is inspect.Parameter.empty or re.search("str|Literal|Any", str(annotation)):
        return value
    if "text" in _plain_forms(annotation) and not isinstance(annotation, str):  # A `str` enum.
        return value
    wanted = inspect.formatannotation(annotation)
    raise InputError(f"`{name}` takes {wanted}, not the text {value!r}.")
