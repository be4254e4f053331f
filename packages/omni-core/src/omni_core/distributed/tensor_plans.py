"""Defines the plans that say which layers tensor parallelism divides, and works out a rank's parts.

diffusers and transformers have plans for many of their models. A family's `tensor_plans` table adds
to those, by class names that are spelled as `integrations.class_names` describes.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from omni_core.integrations.class_names import table_name
from omni_core.internals.tensor_plans import library_plan, read_style
from omni_core.plugin.families import family_table
from omni_core.weights.parts import Part
from omni_core.weights.quantized.layers import QuantizedLinear
from omni_core.weights.quantized.slicing import input_multiple

COLWISE = "colwise"
"""Each rank makes some of the layer's outputs."""
ROWWISE = "rowwise"
"""Each rank has some of the layer's inputs, and the ranks sum their outputs."""
ROWWISE_SPLIT_INPUT = "rowwise_split_input"
"""As `ROWWISE`, for a layer whose whole input is on every rank."""
NORM_ACROSS_RANKS = "norm_across_ranks"
"""For an RMSNorm over all the outputs of a `COLWISE` layer."""

# Under these of transformers' styles every rank ends with the whole output, so they can stay whole.
_WHOLE_STYLES = (
    "colwise_gather_output",
    "embedding_rowwise",
    "ep_dispatch_experts",
    "moe_tp_experts",
    "replicated_with_grad_allreduce",
)
_HEAD_COUNTS = ("heads", "n_heads", "num_heads")
_GROUPS = "num_key_value_groups"  # In transformers, how many heads of queries share one of keys.


@dataclass(frozen=True, kw_only=True)
class TensorPlan:
    """A TensorPlan says how the layers inside one class of module are divided among ranks.

    Paths start from that module, and "*" stands for every child. One that names nothing is skipped.
    """

    layers: Mapping[str, str]
    """By path, a layer's style, which is one of this module's constants."""
    counts: tuple[str, ...] = ()
    """The paths of numbers, such as "attn.heads", that must be divided by the number of ranks."""


def styled(style: str, *paths: str) -> dict[str, str]:
    """Returns the entries of a plan that give these layers one style."""
    return dict.fromkeys(paths, style)


_T5_ATTENTION = TensorPlan(
    layers=styled(COLWISE, "q", "k", "v", "relative_attention_bias") | styled(ROWWISE, "o"),
    counts=("n_heads", "inner_dim"),
)
_T5_MLP = TensorPlan(layers=styled(COLWISE, "wi", "wi_0", "wi_1") | styled(ROWWISE, "wo"))
_DECODER_LAYER = TensorPlan(
    layers=styled(COLWISE, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    | styled(COLWISE, "mlp.gate_proj", "mlp.up_proj")
    | styled(ROWWISE, "self_attn.o_proj", "mlp.down_proj")
)
_MODELS = "transformers.models"
_TEXT_ENCODER_PLANS = {
    f"{_MODELS}.t5.modeling_t5.T5Attention": _T5_ATTENTION,
    f"{_MODELS}.t5.modeling_t5.T5DenseActDense": _T5_MLP,
    f"{_MODELS}.t5.modeling_t5.T5DenseGatedActDense": _T5_MLP,
    f"{_MODELS}.umt5.modeling_umt5.UMT5Attention": _T5_ATTENTION,
    f"{_MODELS}.umt5.modeling_umt5.UMT5DenseActDense": _T5_MLP,
    f"{_MODELS}.umt5.modeling_umt5.UMT5DenseGatedActDense": _T5_MLP,
    f"{_MODELS}.qwen3_vl.modeling_qwen3_vl.Qwen3VLTextDecoderLayer": _DECODER_LAYER,
}
"""For the text encoders that several families use, and for which transformers has no plan."""


class IndivisibleError(Exception):
    """Says why a model cannot be divided among so many ranks, as a clause such as "it has..."."""

    remedy = "Leave it out"


class _UnevenError(IndivisibleError):
    """Says that the model could be divided among some other number of ranks."""

    remedy = "Choose another size, or leave it out"


@dataclass
class ModelDivision:
    """A ModelDivision is what one rank keeps of one model. Everything is named by its path."""

    styles: dict[str, str] = field(default_factory=dict)
    parts: dict[str, Part] = field(default_factory=dict)
    divisors: dict[str, int] = field(default_factory=dict)
    """What to divide some of the modules' numbers by, such as their counts of heads."""


def division_of(model: nn.Module, rank: int, ranks: int) -> ModelDivision:
    """Returns a rank's parts of a whole model, which needs no weights, or says why it has none."""
    division = ModelDivision()
    planned: dict[str, Any] = {}
    for prefix, module in model.named_modules():
        plan = _listed_plan(module)
        for pattern, style in {**library_plan(module), **plan.layers}.items():
            planned |= dict.fromkeys(_paths(module, prefix, pattern), style)
        for pattern in plan.counts:
            owner, _, name = pattern.rpartition(".")
            division.divisors |= {f"{path}.{name}": ranks for path in _paths(module, prefix, owner)}

    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for path, planned_style in planned.items():
        layer: Any = model.get_submodule(path)
        style, proportions = read_style(planned_style, layer)
        if style in _WHOLE_STYLES:
            continue
        _check_layer(path, layer, style)
        if uses[layer.weight] > 1:
            raise IndivisibleError(f"its {path} shares its weight with another layer")
        sharing = _ranks_per_head(model, path, ranks) if style == COLWISE else 1
        if sharing > 1:
            division.divisors[f"{path.rpartition('.')[0]}.{_GROUPS}"] = sharing
        division.styles[path] = style
        division.parts |= _parts(path, layer, style, proportions, rank // sharing, ranks // sharing)
    if not division.styles:
        raise IndivisibleError(f"there is no plan for a {type(model).__name__}")
    return division


def _listed_plan(module: nn.Module) -> TensorPlan:
    name = table_name(type(module))
    plan = family_table("tensor_plans").get(name) or _TEXT_ENCODER_PLANS.get(name)
    return plan or TensorPlan(layers={})


def _paths(module: nn.Module, prefix: str, pattern: str) -> Iterator[str]:
    """Yields the paths of the modules that a pattern names, below a module at `prefix`."""
    if not pattern:
        yield prefix
        return
    first, _, rest = pattern.partition(".")
    for name, child in module.named_children():
        if first in ("*", name):
            yield from _paths(child, f"{prefix}.{name}".lstrip("."), rest)


def _check_layer(path: str, layer: Any, style: str) -> None:
    classes = {
        COLWISE: (nn.Linear, QuantizedLinear, nn.Embedding),
        ROWWISE: (nn.Linear, QuantizedLinear),
        ROWWISE_SPLIT_INPUT: (nn.Linear, QuantizedLinear),
        NORM_ACROSS_RANKS: (nn.RMSNorm,),
    }
    if style not in classes:
        raise IndivisibleError(f"its plan gives {path} the style {style!r}, which omni lacks")
    is_plain = type(layer) in classes[style] and type(layer.weight) is nn.Parameter
    if not (is_plain and layer.weight.is_floating_point()):
        raise IndivisibleError(
            f"its {path} is a {type(layer).__name__} that another library has quantized or changed"
        )


def _ranks_per_head(model: nn.Module, path: str, ranks: int) -> int:
    """Returns how many ranks need each output of a `COLWISE` layer, or refuses to cut its heads.

    That is 1, except for the keys and values of a language model that has fewer heads than ranks.
    """
    parent_path = path.rpartition(".")[0]
    settings, layer = vars(model.get_submodule(parent_path)), model.get_submodule(path)
    heads = next((settings[name] for name in _HEAD_COUNTS if name in settings), 0)
    head_dim = settings.get("head_dim")
    if _GROUPS in settings and head_dim and isinstance(layer, nn.Linear):
        heads = layer.out_features // head_dim
        if path.endswith((".k_proj", ".v_proj")) and ranks % heads == 0:
            return int(ranks // heads)
    if heads % ranks:
        raise _UnevenError(f"{ranks} does not divide the heads of its {path} ({heads})")
    return 1


def _parts(
    path: str, layer: Any, style: str, proportions: tuple[int, ...], rank: int, ranks: int
) -> dict[str, Part]:
    """Returns a rank's parts of one layer: an equal share of each projection that it packs."""
    is_linear = isinstance(layer, nn.Linear)
    is_summed = style in (ROWWISE, ROWWISE_SPLIT_INPUT)
    shape = (layer.out_features, layer.in_features) if is_linear else tuple(layer.weight.shape)
    dim = 1 if is_summed or isinstance(layer, nn.Embedding) else 0
    multiple = 1
    if is_summed and isinstance(layer, QuantizedLinear):
        multiple = input_multiple(layer.format)

    ranges = []
    start = 0
    for proportion in proportions:
        width = shape[dim] * proportion // sum(proportions)
        if width % ranks:
            raise _UnevenError(f"{ranks} does not divide the width of its {path} ({width})")
        share = width // ranks
        if share % multiple:
            raise _UnevenError(
                f"its {path} is {layer.format_name}, in groups of {multiple} inputs, and a rank "
                f"would have {share}"
            )
        ranges.append(range(start + rank * share, start + (rank + 1) * share))
        start += width

    parts = {f"{path}.weight": Part(shape, dim, tuple(ranges))}
    if is_linear and layer.bias is not None:
        kept = (range(shape[0]),) if is_summed else tuple(ranges)
        parts[f"{path}.bias"] = Part(shape[:1], 0, kept, is_zero=is_summed and rank > 0)
    return parts
