"""Derives flags from the declarations of options, deploy keys and server settings.

It imports pydantic, so the parser loads it only for a command that has such flags.
"""

import argparse
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from omni_core.config.deploy.schema import stage_keys
from omni_core.config.keys import family_key_models
from omni_core.config.server import ServerSettings, flag_of, metavar_of
from omni_core.config.settings import DTYPES
from omni_core.config.values import read_mapping
from omni_core.options.diffusion import DiffusionOptions
from omni_core.options.http import members_of
from omni_core.options.model import Options
from omni_core.options.request import RequestOptions
from omni_core.options.speech import VoiceOptions
from omni_core.options.text import TextOptions
from omni_core.options.transcribe import TranscribeOptions
from omni_core.options.wording import describe_default
from omni_core.plugin import InputError


class OptionFlag(NamedTuple):
    """An OptionFlag is a short way to give one request option, in place of --option."""

    flag: str
    metavar: str
    model: type[Options]
    dest: str
    """Its name among the parsed arguments, which must differ from those of the deploy keys."""
    action: str = "store"


OPTION_FLAGS = {
    "size": OptionFlag("--size", "WxH", DiffusionOptions, "size"),
    "num_frames": OptionFlag("--frames", "N", DiffusionOptions, "frames"),
    "num_inference_steps": OptionFlag("--steps", "N", DiffusionOptions, "steps"),
    "scheduler": OptionFlag("--scheduler", "NAME", DiffusionOptions, "scheduler"),
    "max_tokens": OptionFlag("--max-tokens", "N", TextOptions, "max_tokens"),
    "temperature": OptionFlag("--temperature", "T", TextOptions, "temperature"),
    "voice": OptionFlag("--voice", "NAME", VoiceOptions, "request_voice", "once"),
    "language": OptionFlag("--language", "CODE", TranscribeOptions, "request_language"),
    "beam_size": OptionFlag("--beam-size", "N", TranscribeOptions, "beam_size"),
}
"""By option, its flag."""


def _processor_kwargs(text: str) -> Mapping[str, Any]:
    try:
        return read_mapping("mm_processor_kwargs", text, None, '{"do_image_splitting": false}')
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


_DTYPE_HELP = "The type of the weights and activations (default: the platform's)"
KEY_FLAGS: Mapping[str, Mapping[str, Any]] = {
    "stage_init_timeout": {"metavar": "SECONDS"},
    "offload": {"metavar": "NAME"},
    "max_memory": {"metavar": "SIZE"},
    "diffusion_offload_config": {"metavar": "JSON", "action": "once"},
    "enable_cpu_offload": {},
    "enable_layerwise_offload": {},
    "enable_distributed_layerwise_offload": {},
    "ulysses_degree": {"aliases": ("--usp",)},
    "cfg_parallel_size": {},
    "pipeline_parallel_size": {},
    "tensor_parallel_size": {},
    "vae_patch_parallel_size": {},
    "use_hsdp": {},
    "hsdp_shard_size": {},
    "hsdp_replicate_size": {},
    "vae_tiling": {},
    "vae_use_tiling": {},
    "vae_use_slicing": {},
    "lora": {"metavar": "PATH", "action": "append", "aliases": ("--lora-path",)},
    "lora_scale": {"metavar": "X", "action": "append", "type": float},
    "base_model": {"metavar": "MODEL", "action": "once"},
    "components": {
        "flag": "--component",
        "dest": "components",
        "metavar": "NAME=SOURCE",
        "action": "append",
        "description": "Replace or add a component, such as `vae` or `controlnet`, from a folder, "
        "an id or a file",
    },
    "ip_adapter": {"metavar": "FILE", "action": "append"},
    "ip_adapter_scale": {"metavar": "X", "action": "append", "type": float},
    "ip_adapter_encoder": {"metavar": "MODEL", "action": "once"},
    "textual_inversion": {"metavar": "FILE", "action": "append"},
    "cache_backend": {"metavar": "NAME"},
    "cache_config": {"metavar": "JSON", "action": "once"},
    "quantization": {"metavar": "METHOD", "action": "once"},
    "diffusion_quantization_config": {"metavar": "JSON", "action": "once"},
    "chat_template": {"metavar": "FILE", "action": "once"},
    "response_template": {"metavar": "FILE", "action": "once"},
    "mm_processor_kwargs": {"metavar": "JSON", "action": "once", "type": _processor_kwargs},
    "revision": {"metavar": "NAME"},
    "variant": {"metavar": "NAME"},
    "dtype": {"metavar": None, "choices": DTYPES, "description": _DTYPE_HELP},
    "attention": {"metavar": "KERNEL"},
    "diffusion_attention_backend": {"metavar": "NAME"},
    "trust_remote_code": {},
    "allow_pickle": {},
    "enable_sleep_mode": {},
}
"""The deploy keys that are flags too, each with what its declaration does not tell argparse."""


def add_option_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds the flags of these request options, which are among `OPTION_FLAGS`."""
    for name in names:
        flag, metavar, model, dest, action = OPTION_FLAGS[name]
        _add(parser, flag, model.declared()[name], metavar=metavar, dest=dest, action=action)


def add_sample_count_flag(parser: argparse.ArgumentParser) -> None:
    """Adds -n."""
    field = RequestOptions.declared()["n"]
    _add(parser, "-n", field, default=field.default)


def add_seed_flag(parser: argparse.ArgumentParser) -> None:
    """Adds --seed."""
    _add(parser, "--seed", RequestOptions.declared()["seed"], metavar="S", action="once")


def add_key_flags(parser: argparse.ArgumentParser, *more_keys: str) -> None:
    """Adds the flags of `KEY_FLAGS`, of `more_keys`, and of the installed families' keys."""
    declared = stage_keys()
    for name in (*more_keys, *KEY_FLAGS):
        _add(parser, field=declared[name], **{"flag": flag_of(name), **KEY_FLAGS.get(name, {})})
    for key_model in family_key_models():
        for name, field in key_model.fields.items():
            if all(map(_is_mapping, members_of(field.annotation))):  # A flag gives only text.
                continue
            description = f"For {key_model.family.record.title}. {field.description or ''}"
            # A flag that is taken stays as it is. The key still works in a deploy file.
            with suppress(argparse.ArgumentError):
                _add(parser, flag_of(name), field, dest=family_dest(name), description=description)


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for each of the server's settings, which validate the text themselves."""
    for name, field in ServerSettings.model_fields.items():
        metavar = metavar_of(field)
        if metavar is None:
            _add(parser, flag_of(name), field)
            continue
        action = "append" if field.default == () else "store"
        if name == "api_key":
            action = "once"
        _add(parser, flag_of(name), field, metavar=metavar, action=action, type=str)


def family_dest(key: str) -> str:
    """Returns a family key's name among the parsed arguments, prefixed to avoid any clash."""
    return f"family_{key}"


def _add(
    parser: argparse.ArgumentParser,
    flag: str,
    field: FieldInfo,
    aliases: tuple[str, ...] = (),
    description: str | None = None,
    **overrides: Any,
) -> None:
    """Adds a flag that is None unless it is typed, with its type and help from a declaration."""
    types = set(members_of(field.annotation))
    notes = []
    keywords: dict[str, Any]
    if types == {bool}:
        keywords = {"action": "store_true", "default": None}
    else:
        value_type = types.pop() if types in ({int}, {float}) else str
        keywords = {"type": value_type, "metavar": "N" if value_type is int else "VALUE"}
        if "choices" not in overrides and (choices := _literal_choices(field.annotation)):
            notes.append(f"one of {', '.join(choices)}")
        if default := describe_default(field):
            notes.append(f"default: {default}")
    if overrides.get("action") == "append":
        notes.append("may be repeated")
    help_text = description or field.description or ""
    if notes:
        help_text += f" ({'; '.join(notes)})"
    help_text = help_text.replace("`", "").replace("%", "%%")  # argparse would format a lone %.
    parser.add_argument(flag, *aliases, help=help_text, **keywords | overrides)


def _is_mapping(member: Any) -> bool:
    kind = get_origin(member) or member
    return isinstance(kind, type) and issubclass(kind, BaseModel | Mapping)


def _literal_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [str(choice) for choice in get_args(annotation) if choice is not False]
    return [choice for member in get_args(annotation) for choice in _literal_choices(member)]
