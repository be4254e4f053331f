"""The request options of OmniVoice."""

from omni_core.options.model import option
from omni_core.options.request import DenoisingOptions
from omni_core.options.speech import CloningOptions


class OmniVoiceOptions(DenoisingOptions, CloningOptions):
    """OmniVoiceOptions choose a voice, and set the denoising that turns text into its speech."""

    subject = "OmniVoice"

    guidance_scale: float | None = option(
        "How closely the speech follows the text and the voice",
        default_text="the makers', which is 2",
        ge=0,
        le=100,
    )
