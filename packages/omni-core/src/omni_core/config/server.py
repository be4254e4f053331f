"""The server's settings, checked before torch is imported. Each field is a flag of `omni serve`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
)
from pydantic.fields import FieldInfo

from omni_core.config.values import byte_count
from omni_core.options.model import option
from omni_core.options.wording import invalid_value, main_problem

KEY_VARIABLE = "OMNI_API_KEY"
_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_]([a-z0-9_.-]*[a-z0-9])?)"
_PORT = r"(:\d{1,5})?"


@dataclass(frozen=True)
class Metavar:
    """A Metavar is the word that stands for a setting's value in `--help`."""

    word: str


def metavar_of(field: FieldInfo) -> str | None:
    """Returns the word for a setting's value, or None for a switch, which takes no value."""
    return next((marker.word for marker in field.metadata if isinstance(marker, Metavar)), None)


def flag_of(name: str) -> str:
    """Returns the command line's spelling of a setting, such as --max-steps."""
    return f"--{name.replace('_', '-')}"


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("It is empty. Give it a value, or leave it out.")
    return text


def _clean_key(text: str) -> str:
    # An unset shell variable gives an empty key, which must not open the server up.
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise ValueError("It is empty, or has spaces or other than ASCII. Give another key.")
    return text.strip()


def _matching(pattern: str, example: str) -> AfterValidator:
    def check(text: str) -> str:
        normalized = text.strip().lower().removesuffix("/")
        if not re.fullmatch(pattern, normalized):
            raise ValueError(f"It takes one like {example}, not {text!r}.")
        return normalized

    return AfterValidator(check)


def _real_path(path: str | Path) -> Path:
    # `Path.expanduser` would raise for an unknown user.
    return Path(os.path.expanduser(_not_blank(str(path)))).resolve()  # noqa: PTH111


def _existing_folder(path: Path) -> Path:
    if not path.is_dir():
        raise ValueError(f"{str(path)!r} is not a folder. Check its path.")
    return path


def _as_bytes(size: object, info: ValidationInfo) -> int:
    return byte_count(flag_of(info.field_name or ""), size)


def _setting(description: str, metavar: str, default: object = None, **more: Any) -> Any:
    return option(description, Metavar(metavar), default=default, **more)


_Name = Annotated[str, AfterValidator(_not_blank)]
_Key = Annotated[str, AfterValidator(_clean_key)]
_Count = Annotated[int, Field(ge=1)]
_Seconds = Annotated[float, Field(ge=0)]
_Size = Annotated[int, BeforeValidator(_as_bytes)]
_Path = Annotated[Path, BeforeValidator(_real_path)]
_Folder = Annotated[_Path, AfterValidator(_existing_folder)]
_HostName = Annotated[str, _matching(_HOST, "omni.example.org")]
_Origin = Annotated[str, _matching(f"https?://{_HOST}{_PORT}", "https://example.org")]
_MediaHost = Annotated[str, _matching(_HOST + _PORT, "example.org or example.org:8080")]
_JobId = Annotated[str, _matching("all|video_[0-9a-f]{32}", "video_ and 32 hex digits, or all")]


class ServerSettings(BaseModel):
    """ServerSettings say where the server listens, who may call it, and how much they may ask."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    host: _Name = _setting("The address to listen on", "H", "127.0.0.1")
    port: int = _setting(
        "The port to listen on, where 0 takes a free one", "P", 8000, ge=0, le=65535
    )
    api_key: _Key | None = _setting(
        f"The key that clients must send. Prefer {KEY_VARIABLE}, since `ps` shows a flag",
        "K",
        repr=False,
    )
    allow_no_key: bool = option("Listen beyond loopback with no key, open to anyone", default=False)
    log_prompts: bool = option(
        "Log errors and warnings whole, though they may quote a prompt", default=False
    )
    served_model_name: tuple[_Name, ...] = _setting("A name for the model in requests", "NAME", ())
    allow_host: tuple[_HostName, ...] = _setting(
        "A host name by which the server may be reached without a key", "NAME", ()
    )
    allow_origin: tuple[_Origin, ...] = _setting(
        "Another site whose pages may call the server", "URL", ()
    )
    allow_media_host: tuple[_MediaHost, ...] = _setting(
        "A host, with or without a port, from which requests' URLs are fetched", "HOST", ()
    )
    lora_dir: _Folder | None = _setting("The folder of the LoRAs that requests may name", "FOLDER")

    job_dir: _Path | None = _setting(
        "The folder where video jobs are kept",
        "FOLDER",
        default_text="one in $XDG_STATE_HOME/omni/jobs",
    )
    job_ttl: _Seconds = _setting(
        "How long a job is kept after its first download, or after it fails", "SECONDS", 86400
    )
    undownloaded_job_ttl: _Seconds | None = _setting(
        "How long a finished video waits for its first download", "SECONDS", default_text="for ever"
    )
    max_job_store_size: _Size = _setting(
        "The size of the stored jobs at which new ones are refused",
        "SIZE",
        32 * 2**30,
        default_text="32GiB",
    )
    adopt_job: tuple[_JobId, ...] = _setting(
        "A stored job whose model is unknown, or `all`, for this server to take over", "ID", ()
    )
    drain_timeout: _Seconds = _setting(
        "How long running work has to finish after SIGTERM", "SECONDS", 30
    )

    max_body_size: _Size = _setting(
        "The largest request body, or file fetched from a URL",
        "SIZE",
        32 * 2**20,
        default_text="32MiB",
    )
    max_pixels: _Count = _setting("The most pixels in an image or frame, in or out", "N", 4096**2)
    max_input_pixels: _Count | None = _setting(
        "The most pixels in an image that is sent, which is then scaled down to --max-pixels",
        "N",
        default_text="67108864, or --max-pixels if that is given",
    )
    max_frames: _Count = _setting("The most frames that a request may ask for", "N", 1024)
    max_video_pixels: _Count = _setting("The most pixels in all the frames of a video", "N", 2**30)
    max_steps: _Count = _setting("The most denoising steps that a request may ask for", "N", 1000)
    max_audio_seconds: _Seconds = _setting("The most audio in one request", "SECONDS", 3600)
    max_n: _Count = _setting("The most samples in one request", "N", 16)
    max_connections: _Count = _setting(
        "The most requests and live sessions that may be open at once", "N", 512
    )


def server_settings(flags: Mapping[str, Any], environment: Mapping[str, str]) -> ServerSettings:
    """Returns the settings that the parsed flags and the environment give.

    Raises:
        InputError: A value is not allowed. The message names its flag or its variable.
    """
    fields = ServerSettings.model_fields
    values = {name: flags[name] for name in fields if flags.get(name) is not None}
    sources = {name: flag_of(name) for name in values}
    if KEY_VARIABLE in environment and "api_key" not in values:
        values["api_key"] = environment[KEY_VARIABLE]
        sources["api_key"] = KEY_VARIABLE
    try:
        return ServerSettings.model_validate(values)
    except ValidationError as error:
        name = str(main_problem(error)["loc"][0])
        # pydantic's own error is not chained, since it quotes the value, which may be the key.
        raise invalid_value(sources[name], fields[name], error) from None
