"""Where each transformer's tokens are split and joined, and which attention spans the ranks.

Only models that the tests compare with one rank are here. Having a `_cp_plan` is not enough: that
does not say how streams meet in attention, and some are wrong.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Cut(NamedTuple):
    """Like diffusers' `ContextParallelInput`. A tensor with other `expected_dims` stays whole."""

    split_dim: int
    expected_dims: int | None = None


class Join(NamedTuple):
    """Like diffusers' `ContextParallelOutput`."""

    gather_dim: int


class AttentionCall(NamedTuple):
    """The streams of one attention call, in order. A stream is named for the argument that is cut,
    or else for the module whose output is."""

    queries: tuple[str, ...]
    keys: tuple[str, ...]


WHOLE = "a stream that is never cut"


@dataclass(frozen=True, kw_only=True)
class UlyssesPlan:
    processors: tuple[str, ...]
    attention: Mapping[str, tuple[AttentionCall, ...]]
    """Each module's calls. Other attention has all its keys on every rank."""
    cuts: Mapping[str, Any] = field(default_factory=dict)
    """In the form of `_cp_plan`, whose entries for the same modules these replace."""
    tokens: str = "hidden_states"
    """The stream that is joined."""
    resizes_mask: bool = False
    """The processor adds to its mask a key for each token that this rank has."""

    def all_cuts(self, model: object) -> dict[str, Any]:
        return {**(getattr(model, "_cp_plan", None) or {}), **self.cuts}


def _among(*streams: str) -> tuple[AttentionCall]:
    return (AttentionCall(streams, streams),)


def _outputs(dim: int) -> dict[int, Cut]:
    return {0: Cut(dim), 1: Cut(dim)}


_ALONE, _JOINT = _among("hidden_states"), _among("encoder_hidden_states", "hidden_states")
_FLUX = {"transformer_blocks.*.attn": _JOINT, "single_transformer_blocks.*.attn": _JOINT}
_Z_BLOCK = {"freqs_cis": Cut(1), "noise_mask": Cut(1)}

PLANS = {
    "WanTransformer3DModel": UlyssesPlan(
        processors=("WanAttnProcessor",), attention={"blocks.*.attn1": _ALONE}
    ),
    "MiniMaxH3Transformer3DModel": UlyssesPlan(
        processors=("MiniMaxH3AttnProcessor",), attention={"transformer_blocks.*.attn": _ALONE}
    ),
    "FluxTransformer2DModel": UlyssesPlan(processors=("FluxAttnProcessor",), attention=_FLUX),
    "Flux2Transformer2DModel": UlyssesPlan(
        processors=("Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"), attention=_FLUX
    ),
    "QwenImageTransformer2DModel": UlyssesPlan(
        processors=("QwenDoubleStreamAttnProcessor2_0",),
        attention={"transformer_blocks.*.attn": _JOINT},
        cuts={"transformer_blocks.*": {"modulate_index": Cut(1)}},  # The text's mask stays whole.
        resizes_mask=True,
    ),
    "SD3Transformer2DModel": UlyssesPlan(
        processors=("JointAttnProcessor2_0",),
        attention={
            "transformer_blocks.*.attn": _among("pos_embed", "context_embedder"),
            "transformer_blocks.*.attn2": _among("pos_embed"),
        },
        # Not at the first block, which skip-layer guidance may leave out.
        cuts={"pos_embed": {0: Cut(1)}, "context_embedder": {0: Cut(1)}, "proj_out": Join(1)},
        tokens="pos_embed",
    ),
    "ZImageTransformer2DModel": UlyssesPlan(
        processors=("ZSingleStreamAttnProcessor",),
        attention={"noise_refiner.*.attention": _among("x"), "layers.*.attention": _among("x")},
        cuts={
            "noise_refiner.0": {"x": Cut(1)},
            "noise_refiner.*": _Z_BLOCK,
            "noise_refiner.-1": Join(1),
            "layers.0": {"x": Cut(1)},
            "layers.*": _Z_BLOCK,
            "all_final_layer.*": {"noise_mask": Cut(1)},
            "all_final_layer.*.linear": Join(1),
        },
        tokens="x",
    ),
    "Cosmos3OmniTransformer": UlyssesPlan(
        processors=("Cosmos3AttnProcessor",),
        attention={
            "layers.*.self_attn": (*_among(WHOLE), AttentionCall(("gen_seq",), (WHOLE, "gen_seq")))
        },
        cuts={
            "layers.0": {"gen_seq": Cut(0)},
            "layers.*": {"rotary_emb": (None, None, Cut(0), Cut(0))},
            "norm_moe_gen": Join(0),
        },
        tokens="gen_seq",
    ),
    "LTX2VideoTransformer3DModel": UlyssesPlan(
        processors=("LTX2AudioVideoAttnProcessor", "LTX2PerturbedAttnProcessor"),
        attention={
            "transformer_blocks.*.attn1": _ALONE,
            "transformer_blocks.*.video_to_audio_attn": (
                AttentionCall((WHOLE,), ("hidden_states",)),
            ),
        },
        # Only the video is split.
        cuts={
            "": {"hidden_states": Cut(1), "timestep": Cut(1, 2), "video_keyframes_mask": Cut(1)},
            "rope": _outputs(-2),
            "cross_attn_rope": _outputs(-2),
        },
        resizes_mask=True,
    ),
}
"""By the exact name of a stock class."""
