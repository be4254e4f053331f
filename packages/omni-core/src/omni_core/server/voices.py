"""Decides which voices a client may ask for. A stage lists them in `effective`, as "voices"."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_core.options.speech import SPEAKER_SEPARATOR
from omni_core.plugin.errors import unknown
from omni_core.runtime.pool import Pool
from omni_core.server.abilities import Route
from omni_core.server.bodies import ClosedObject, Name
from omni_core.server.errors import ApiError

_DEFAULT_VOICE_NAMES = {
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova", "onyx"),
    *("sage", "shimmer", "verse", "default"),
}
"""OpenAI's voices, which all mean the model's default, as "default" does."""


class VoiceId(ClosedObject):
    """A VoiceId is OpenAI's other way to name a voice."""

    id: Name


Voice = Name | VoiceId


def reads_option(route: Route, option: str) -> bool:
    """Returns whether a stage of the route reads an option.

    A stage that names no options counts, unless it is a diffusion stage, whose pipeline decides.
    """
    for pool in route:
        if pool.info.options is None:
            if not pool.info.is_diffusion:
                return True
        elif option in pool.info.options:
            return True
    return False


def voices_of(route: Route) -> Mapping[str, Sequence[str]]:
    """Returns the voices on offer, each with the names of its language if the stage gives them."""
    voices = _speaking_stage(route).info.effective.get("voices") or ()
    return voices if isinstance(voices, Mapping) else dict.fromkeys(voices, ())


def default_voice(route: Route) -> str | None:
    """Returns the voice that speaks when a request names none, if the stage says which."""
    pool = _speaking_stage(route)
    defaults = pool.config.values.get("default_sampling_params") or {}
    name: str | None = defaults.get("voice") or pool.info.effective.get("voice")
    return name


def voice_options(route: Route, voice: Voice | None) -> dict[str, Any]:
    """Returns the `voice` option for a client's choice, or nothing for the default voice.

    If the stage lists voices, only those pass, so that no client can make it download one.
    """
    name = voice.id if isinstance(voice, VoiceId) else voice
    voices = voices_of(route)
    if name in voices:
        return {"voice": name}
    if name and reads_option(route, "speaker") and _without_speaker(name) in voices:
        return {"voice": name}  # The stage checks the speaker.
    if not name or name.lower() in _DEFAULT_VOICE_NAMES or name == default_voice(route):
        return {}
    if voices:
        raise ApiError(
            f"{unknown('`voice`', name, voices)} The server offers those that it had on its disk "
            "when it started.",
            code="voice_not_found",
            param="voice",
        )
    if not reads_option(route, "voice"):
        raise ApiError('This model has no voices. Give "default" as `voice`.', param="voice")
    return {"voice": name}


def check_language(route: Route, voice: str | None, language: str) -> None:
    """Refuses a language that a voice does not speak, for a stage whose voices each have one."""
    requested = _normalize_language(language.strip())
    voices = voices_of(route)
    voice = voice or default_voice(route) or ""
    spoken = voices.get(voice) or voices.get(_without_speaker(voice), ())
    if requested == "auto" or _is_among(requested, spoken):
        return
    cause = f"The voice {voice} speaks {spoken[0]}" if spoken else "This model takes no language"
    suitable = ", ".join(name for name, names in voices.items() if _is_among(requested, names))
    remedy = f", or set `voice` to one of: {suitable}" if suitable else ""
    raise ApiError(
        f"{cause}, so `language` cannot be {language!r}. Leave it out{remedy}.",
        code="unsupported_parameter",
        param="language",
    )


def _without_speaker(voice: str) -> str:
    return voice.partition(SPEAKER_SEPARATOR)[0]


def _normalize_language(name: str) -> str:
    return name.lower().replace("_", "-")


def _is_among(language: str, names: Sequence[str]) -> bool:
    """Returns whether a language is one of these. With no region it matches any: en is en_US."""
    normalized = [_normalize_language(name) for name in names]
    return any(language in (name, name.partition("-")[0]) for name in normalized)


def _speaking_stage(route: Route) -> Pool:
    return next((pool for pool in route if "voice" in (pool.info.options or ())), route[-1])
