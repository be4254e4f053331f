"""The server's settings, checked before torch is imported. Each field is a flag of `omni serve`."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from omni_core.config.values import byte_count
from omni_core.plugin.errors import InputError

KEY_VARIABLE = "OMNI_API_KEY"
_HOST = r"(\[[0-9a-f:.]+\]|[a-z0-9_]([a-z0-9_.-]*[a-z0-9])?)"
_PORT = r"(:\d{1,5})?"

_Reader = Callable[[str, str], object]


def _whole(low: int = 1, high: int = 2**40) -> _Reader:
    def read(flag: str, text: str) -> int:
        if not re.fullmatch(r"\d{1,18}", text) or not low <= int(text) <= high:
            most = f" to {high}" if high < 2**40 else ""
            raise InputError(f"{flag} must be a whole number from {low}{most}, not {text!r}.")
        return int(text)

    return read


def _seconds(flag: str, text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text) or not math.isfinite(float(text)):
        raise InputError(f"{flag} must be a number of seconds, such as 30, not {text!r}.")
    return float(text)


def _like(pattern: str, example: str) -> _Reader:
    def read(flag: str, text: str) -> str:
        if not re.fullmatch(pattern, own := text.strip().lower().removesuffix("/")):
            raise InputError(f"{flag} takes one like {example}, not {text!r}.")
        return own

    return read


def _name(flag: str, text: str) -> str:
    if not text.strip():
        raise InputError(f"{flag} is empty. Give it a value, or leave it out.")
    return text


def _key(flag: str, text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):  # An unset shell variable must not open it up.
        raise InputError(f"{flag} is empty, or has spaces or other than ASCII. Give another key.")
    return text.strip()


def _path(flag: str, text: str) -> Path:
    return Path(os.path.expanduser(_name(flag, text))).resolve()  # noqa: PTH111


def _folder(flag: str, text: str) -> Path:
    if not (path := _path(flag, text)).is_dir():
        raise InputError(f"{flag} {text!r} is not a folder. Check its path.")
    return path


def _flag(default: object, read: _Reader, metavar: str, summary: str) -> Any:
    """One whose default is a tuple may be repeated."""
    return field(default=default, metadata={"read": read, "metavar": metavar, "help": summary})


def _switch(summary: str) -> Any:
    """A flag that takes no value."""
    return field(default=False, metadata={"metavar": None, "help": summary})


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = _flag("127.0.0.1", _name, "H", "the address to listen on")
    port: int = _flag(8000, _whole(0, 65535), "P", "0 takes a free one")
    api_key: str | None = _flag(None, _key, "K", f"require this key; {KEY_VARIABLE} hides it")
    allow_no_key: bool = _switch("listen beyond loopback with no key, open to anyone")
    log_prompts: bool = _switch("log errors and warnings whole, though they may quote a prompt")
    served_model_name: tuple[str, ...] = _flag((), _name, "NAME", "what clients may call the model")
    allow_host: tuple[str, ...] = _flag(
        (), _like(_HOST, "omni.example.org"), "NAME", "a name by which it is reached without a key"
    )
    allow_origin: tuple[str, ...] = _flag(
        (), _like(f"https?://{_HOST}{_PORT}", "https://example.org"), "URL", "a site that may call"
    )
    allow_media_host: tuple[str, ...] = _flag(
        (), _like(_HOST + _PORT, "example.org or example.org:8080"), "HOST", "fetch URLs from it"
    )
    lora_dir: Path | None = _flag(None, _folder, "FOLDER", "requests may name the LoRAs in it")
    job_dir: Path | None = _flag(None, _path, "FOLDER", "where video jobs are kept")
    job_ttl: float = _flag(
        86400, _seconds, "SECONDS", "how long a job is kept after its first download, or failure"
    )
    undownloaded_job_ttl: float | None = _flag(
        None, _seconds, "SECONDS", "how long a video waits for a download (default: for ever)"
    )
    max_job_store_size: int = _flag(32 * 2**30, byte_count, "SIZE", "past it, jobs are refused")
    adopt_job: tuple[str, ...] = _flag(
        (),
        _like("all|video_[0-9a-f]{32}", "video_ and 32 hex digits, or all"),
        "ID",
        "give this server a stored job whose model is unknown, or all of them",
    )
    drain_timeout: float = _flag(30, _seconds, "SECONDS", "for running work, after SIGTERM")
    max_body_size: int = _flag(32 * 2**20, byte_count, "SIZE", "of a request, or a fetched URL")
    max_pixels: int = _flag(4096 * 4096, _whole(), "N", "of a picture or frame, in or out")
    max_frames: int = _flag(1024, _whole(), "N", "of a video")
    max_video_pixels: int = _flag(2**30, _whole(), "N", "in all the frames of a video")
    max_steps: int = _flag(1000, _whole(), "N", "of denoising")
    max_audio_seconds: float = _flag(3600, _seconds, "SECONDS", "of sound in one request")
    max_n: int = _flag(16, _whole(), "N", "samples in one request")
    max_connections: int = _flag(512, _whole(), "N", "requests and live sessions at once")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def server_settings(typed: Mapping[str, Any], environment: Mapping[str, str]) -> ServerSettings:
    values: dict[str, Any] = {}
    if KEY_VARIABLE in environment and typed.get("api_key") is None:
        values["api_key"] = _key(KEY_VARIABLE, environment[KEY_VARIABLE])
    for own in fields(ServerSettings):
        read, flag, given = own.metadata.get("read"), flag_of(own.name), typed.get(own.name)
        if read is None:
            values[own.name] = bool(given)
        elif isinstance(given, list):
            values[own.name] = tuple(read(flag, text) for text in given)
        elif given is not None:
            values[own.name] = read(flag, given)
    return ServerSettings(**values)
