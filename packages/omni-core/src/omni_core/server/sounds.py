"""Measures the sound that a client sends, and refuses it if it is damaged or too long."""

import asyncio
import time

from omni_core.api import InputError
from omni_core.media.audio import measure_audio
from omni_core.media.damage import Damage
from omni_core.server.errors import ApiError
from omni_core.server.inputs import media_bytes, source_of
from omni_core.server.service import Service

_TURN_SECONDS = 0.05
"""Decoding runs in turns this long, to share the threads and to stop when the client leaves."""


async def sound_field(service: Service, value: object, param: str) -> bytes:
    """Returns the file in a body's field, once it is known to be a sound within the limit."""
    data = await media_bytes(service, source_of(value, param), param)
    await sound_seconds(service, data, param)
    return data


async def sound_seconds(
    service: Service, data: bytes, param: str, damage: Damage | None = None
) -> float:
    """Returns a recording's length, and holds it to --max-audio-seconds.

    A header that states too long a length is refused at once. Since a header may lie, the recording
    is then decoded, up to the limit.
    """
    lengths = measure_audio(data, damage)
    seconds = 0.0

    def measure() -> bool:
        """Decodes for one turn, and returns whether it has reached the end."""
        nonlocal seconds
        until = time.monotonic() + _TURN_SECONDS
        for seconds in lengths:
            service.check_limit("max_audio_seconds", round(seconds, 6), param)
            if time.monotonic() > until:
                return False
        return True

    try:
        while not await asyncio.to_thread(measure):
            pass
    except ApiError:
        raise
    except InputError as error:
        raise ApiError(f"`{param}`: {error}", param=param) from error
    except Exception as error:  # If a stage met this error, it would count as a fault.
        message = f"`{param}` could not be decoded. Send a whole WAV, MP3, FLAC or Ogg file."
        raise ApiError(message, param=param) from error
    return seconds
