"""NVIDIA's Cosmos models for video. Their guardrail is a stand-in that passes everything."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import pytest

from omni_core.testing.seeded import VOCAB_SIZE, qwen_tokenizer
from sweep import text
from sweep.case import Case, clip
from sweep.parts import Part
from sweep.rescaled import dimmed


class StandInGuardrail:
    def to(self, device):
        return self

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, video):
        return video


class GuardedCase(Case):
    """The real guardrail is a package of its own, which downloads several models."""

    @contextmanager
    def patched(self):
        package = module_from_spec(ModuleSpec("cosmos_guardrail", None))
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "cosmos_guardrail", package)
            module = sys.modules[self.pipeline_class.__module__]
            patch.setattr(module, "CosmosSafetyChecker", StandInGuardrail)
            yield


_BLOCKS = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "mlp_ratio": 2,
    "text_embed_dim": 32,
    "adaln_lora_dim": 4,
    "max_size": (8, 32, 32),
}
_TRANSFORMER = Part("CosmosTransformer3DModel", **_BLOCKS, num_layers=2)
_CONDITIONED = _TRANSFORMER.but(in_channels=17)
_PROJECTION = {
    "use_crossattn_projection": True,
    "crossattn_proj_in_channels": 64,
    "encoder_hidden_states_channels": 32,
}
_UNIPC = Part("UniPCMultistepScheduler", prediction_type="flow_prediction", use_flow_sigmas=True)

COSMOS = GuardedCase(
    "CosmosTextToWorldPipeline",
    {
        "transformer": _TRANSFORMER,
        "vae": dimmed(
            Part(
                "AutoencoderKLCosmos",
                encoder_block_out_channels=(8, 8, 8, 8),
                decode_block_out_channels=(8, 8, 8, 8),
                num_layers=1,
            ),
            "decoder.conv_out",
            0.3,
        ),
        "scheduler": Part("EDMEulerScheduler", final_sigmas_type="sigma_min"),
    },
    options={"num_frames": 9, "max_sequence_length": 16, "negative_prompt": "snow"},
    note="It was run with a stand-in for its guardrail.",
)
PREDICT = COSMOS.variant(
    "Cosmos2_5_PredictBasePipeline",
    parts={
        "transformer": _CONDITIONED.but(**_PROJECTION),
        "vae": Part("AutoencoderKLWan"),
        "scheduler": _UNIPC,
        "tokenizer": text.chat_tokenizer,
    },
    options={"max_sequence_length": 64},
    input=clip(5),
    input_name="video",
)

CASES = [
    COSMOS,
    COSMOS.variant(
        "CosmosVideoToWorldPipeline",
        parts={"transformer": _CONDITIONED},
        options={"num_frames": 17},
        input=clip(9),
        input_name="video",
    ),
    COSMOS.variant(
        "Cosmos2VideoToWorldPipeline",
        parts={
            "transformer": _CONDITIONED,
            "vae": Part("AutoencoderKLWan"),
            "scheduler": Part("FlowMatchEulerDiscreteScheduler", use_karras_sigmas=True),
        },
        input=clip(5),
        input_name="video",
    ),
    PREDICT,
    PREDICT.variant(
        "Cosmos2_5_TransferPipeline",
        parts={
            "transformer": _CONDITIONED.but(**_PROJECTION, controlnet_block_every_n=1),
            "controlnet": Part(
                "CosmosControlNetModel",
                **_BLOCKS,
                **_PROJECTION,
                n_controlnet_blocks=2,
                in_channels=18,
                model_channels=32,
            ),
        },
        options={"num_frames": None, "num_frames_per_chunk": 5},
        input=clip(7),
        input_name="controls",
    ),
    Case(
        "Cosmos3OmniPipeline",
        {
            "transformer": Part(
                "Cosmos3OmniTransformer",
                hidden_size=32,
                intermediate_size=32,
                head_dim=32,
                num_attention_heads=2,
                num_key_value_heads=1,
                num_hidden_layers=2,
                vocab_size=VOCAB_SIZE,
                rope_axes_dim=[6, 5, 5],
                latent_channel=16,
                patch_latent_dim=64,
            ),
            "text_tokenizer": qwen_tokenizer,
            "scheduler": _UNIPC,
            "enable_safety_checker": False,
        },
        options={"num_frames": 13},
        input=clip(5),
        input_name="video",
        call=lambda pipeline, arguments: {"frames": pipeline(**arguments).video},
    ),
]
