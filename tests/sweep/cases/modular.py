"""Modular pipelines, each with the parts of its classic counterpart."""

from sweep.case import HEIGHT, WIDTH, picture
from sweep.cases import (
    cosmos,
    flux,
    ltx,
    picture_transformers,
    qwen_image,
    stable_diffusion,
    video_transformers,
    wan,
)
from sweep.modular import modular
from sweep.parts import Part

_MODULES = (
    cosmos,
    flux,
    ltx,
    picture_transformers,
    qwen_image,
    stable_diffusion,
    video_transformers,
    wan,
)
_CLASSIC = {
    case.name.removesuffix("Pipeline"): case for module in _MODULES for case in module.CASES
}


def like(name, classic=None, models=(), **changes):
    """Returns the case of a modular class, with `models` in place of some of the classic one's."""
    case = _CLASSIC[classic or name]
    return modular(f"{name}ModularPipeline", case.variant(case.name, parts=models), **changes)


def second_denoiser(classic):
    return {"transformer_2": _CLASSIC[classic].parts["transformer"]}


_NO_GUARDRAIL = {"enable_safety_checker": False}
_KONTEXT_SIZES = {
    "diffusers.pipelines.flux.pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS": [
        (WIDTH, HEIGHT)
    ]
}
_KREA_LAYERS = {
    "diffusers.modular_pipelines.krea2.encoders.KREA2_TEXT_ENCODER_SELECT_LAYERS": (0, 1, 2)
}
_QWEN_AREA = {
    "diffusers.modular_pipelines.qwenimage.encoders.calculate_dimensions": lambda *_: (
        WIDTH,
        HEIGHT,
        None,
    )
}
_WAN_22_I2V = Part(
    "WanTransformer3DModel", **{**wan.WAN.parts["transformer"].config, "in_channels": 36}
)
_LTX_DECODER = Part(
    "LTX2VideoDiffusionDecoderModel",
    latent_channels=16,
    decoder_head_dim=16,
    decoder_stage_channels=(128, 64, 32, 32, 16),
    decoder_stage_depths=(1,) * 5,
    decoder_stage_kernels=((1, 1, 1),) * 4,
    decoder_stage5_kernel=(3, 3, 3),
    decoder_t_emb_dim=16,
)

CASES = [
    like("Cosmos3Omni", parts=_NO_GUARDRAIL),
    like(
        "Cosmos3Distilled",
        "Cosmos3Omni",
        {"scheduler": Part("FlowMatchEulerDiscreteScheduler")},
        parts={**_NO_GUARDRAIL, "distilled_sigmas": [1.0, 0.5]},
    ),
    like("ErnieImage"),
    like("Flux"),
    like("FluxKontext", patches=_KONTEXT_SIZES, stock={"max_area": WIDTH * HEIGHT}),
    like("Flux2"),
    like("Flux2Klein", input=[picture(seed, (64, 64)) for seed in (0, 1)]),
    like("Flux2KleinBase", "Flux2Klein"),
    like("Helios"),
    like("HeliosPyramid"),
    like(
        "HeliosPyramidDistilled",
        "HeliosPyramid",
        {"scheduler": Part("HeliosDMDScheduler", gamma=0.3, use_dynamic_shifting=True)},
        options={"guidance_scale": 1.0},
    ),
    like("HunyuanVideo15"),
    like("Ideogram4"),
    like("Krea2", patches=_KREA_LAYERS),
    like("Krea2Turbo", "Krea2", patches=_KREA_LAYERS),
    like("LTX"),
    like("LTX2"),
    like("LTX25", "LTX2", parts={"diffusion_decoder": _LTX_DECODER}),
    like("Echo", "LTX2", options={"sigmas": [1.0, 0.5, 0.0]}),
    like("QwenImage"),
    like("QwenImageEdit", patches=_QWEN_AREA),
    like("QwenImageEditPlus", patches=_QWEN_AREA),
    like("QwenImageLayered", patches=_QWEN_AREA, note="Each sample has a picture for each layer."),
    like("QwenImage21"),
    like("QwenImage21Turbo", "QwenImage21"),
    like("StableDiffusion3"),
    like("StableDiffusionXL"),
    like("Wan"),
    like("WanImage2Video", "WanImageToVideo"),
    like("Wan22", "Wan", second_denoiser("Wan")),
    like(
        "Wan22Image2Video",
        "WanImageToVideo",
        dict.fromkeys(("transformer", "transformer_2"), _WAN_22_I2V),
    ),
    like("Wan22Vace", "WanVACE", second_denoiser("WanVACE")),
    like("ZImage"),
]
