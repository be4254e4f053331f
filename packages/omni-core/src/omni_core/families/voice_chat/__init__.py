"""A spoken assistant, chained from three models that omni's own stages run."""

from pathlib import Path

from omni_core.plugin import Family, Recipe

_FOLDER = Path(__file__).parent


VOICE_CHAT = Family(
    name="voice-chat",
    contract="1.4",
    title="Whisper, SmolLM2 and Piper",
    recipes=[Recipe(_FOLDER / "voice-chat.yaml", {"piper": "piper-tts"})],
)
