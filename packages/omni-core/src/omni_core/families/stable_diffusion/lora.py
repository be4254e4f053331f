"""Says how LoRAs for Stable Diffusion's UNets are read."""

from omni_core.weights.lora.formats import LoraFormat

LORA_CONVERTERS = {
    "stable-diffusion": LoraFormat(
        renames=[(r"(up_blocks_\d+)_attentions_\d+_conv", r"\1_upsamplers_0_conv")],
        loaders={"UNet2DConditionModel": "StableDiffusionXLLoraLoaderMixin"},
    )
}
