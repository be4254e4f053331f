"""Qwen-Image's VAE, which is Wan 2.1's under other class names."""

from omni_core.families.wan.vae import WanAdapter


class QwenImageAdapter(WanAdapter):
    """Serves `AutoencoderKLQwenImage`, which takes a picture as a video of one frame."""

    class_prefix = "QwenImage"
    decoder_takes_first_chunk = False


VAE_ADAPTERS = {"AutoencoderKLQwenImage": QwenImageAdapter}
