"""The voices that a client may ask for. A stage lists them in `effective`, under "voices"."""

from collections.abc import Mapping, Sequence
from typing import Any

from omni_core.plugin.errors import unknown
from omni_core.runtime.pool import Pool
from omni_core.server.abilities import Route
from omni_core.server.bodies import Name, Part
from omni_core.server.errors import ApiError

_OPENAI_NAMES = {"alloy", "ash", "ballad", "cedar", "coral", "echo", "fable", "marin", "nova"}
_OPENAI_NAMES |= {"onyx", "sage", "shimmer", "verse", "default"}


class VoiceId(Part):
    id: Name


Voice = Name | VoiceId


def reads(route: Route, option: str) -> bool:
    """A diffusion stage is left out: it names no options, and `diffusion_options` vets them."""
    return any(
        not pool.info.is_diffusion if (named := pool.info.options) is None else option in named
        for pool in route
    )


def voices_of(route: Route) -> Mapping[str, Sequence[str]]:
    """Each with the names of its language, where the stage gives a mapping."""
    listed = _speaker(route).info.effective.get("voices") or ()
    return listed if isinstance(listed, Mapping) else dict.fromkeys(listed, ())


def default_voice(route: Route) -> str | None:
    pool = _speaker(route)
    stated = pool.config.values.get("default_sampling_params") or {}
    name: str | None = stated.get("voice") or pool.info.effective.get("voice")
    return name


def voice_options(route: Route, voice: Voice | None) -> dict[str, Any]:
    """Only a listed voice passes, so that no client can make the server download one."""
    name, listed = voice.id if isinstance(voice, VoiceId) else voice, voices_of(route)
    if name in listed:
        return {"voice": name}
    if not name or name.lower() in _OPENAI_NAMES or name == default_voice(route):
        return {}
    if listed:
        raise ApiError(
            f"{unknown('`voice`', name, listed)} The server offers those that it had on its disk "
            "when it started.",
            code="voice_not_found",
            param="voice",
        )
    if not reads(route, "voice"):
        raise ApiError('This model has no voices. Give "default" as `voice`.', param="voice")
    return {"voice": name}


def check_language(route: Route, voice: str | None, language: str) -> None:
    """For a stage whose voices each speak one language. "en" and "English" agree with "en_US"."""

    def speaks(names: Sequence[str]) -> bool:
        plain = [name.lower().replace("_", "-") for name in names]
        return asked in {*plain, *(name.partition("-")[0] for name in plain)}

    asked, listed = language.strip().lower().replace("_", "-"), voices_of(route)
    own = listed.get(voice := voice or default_voice(route) or "", ())
    if asked == "auto" or speaks(own):
        return
    found = f"The voice {voice} speaks {own[0]}" if own else "This model takes no language"
    others = ", ".join(name for name, names in listed.items() if speaks(names))
    remedy = f", or set `voice` to one of: {others}" if others else ""
    raise ApiError(
        f"{found}, so `language` cannot be {language!r}. Leave it out{remedy}.",
        code="unsupported_parameter",
        param="language",
    )


def _speaker(route: Route) -> Pool:
    return next((pool for pool in route if "voice" in (pool.info.options or ())), route[-1])
