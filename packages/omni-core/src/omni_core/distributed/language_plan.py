"""Works out which part of each layer of a language model each tensor-parallel rank holds.

It follows the model's own plan in transformers, and reads no weights, so a skeleton will do. That
plan says which layers are divided by their outputs and which by their inputs. Where the cuts fall
is decided here, so that no head and no block of quantized weights is parted.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import nn

from omni_core.api import InputError
from omni_core.planning.head_shares import head_shares, runs
from omni_core.weights.quantized.layers import QuantizedLayer, QuantizedLinear
from omni_core.weights.quantized.slicing import input_multiple

_BY_OUTPUTS, _BY_INPUTS = "colwise", "rowwise"
_KNOWN_STYLES = {_BY_OUTPUTS, _BY_INPUTS, "replicated_with_grad_allreduce", "moe_tp_experts"}
_QKV = ("q_proj", "k_proj", "v_proj")
_ALIGNMENT = 16  # Kernels are fastest on sizes that are multiples of this.


class CutAxis(Enum):
    """A CutAxis says what is divided in a layer."""

    OUTPUTS = auto()
    INPUTS = auto()
    """The layer's output is then the sum of all ranks', as it is for the next two."""
    EXPERT_WIDTH = auto()
    """The inner width of every expert."""
    TOKENS = auto()
    """The rows of an embedding."""


class LayerCut(NamedTuple):
    """A LayerCut divides one layer among the ranks."""

    layer: Any
    axis: CutAxis
    shares: Sequence[range]
    """What each rank keeps. The shares of a repeated KV head are the same."""


def plan_cuts(model: Any, ranks: int) -> list[LayerCut]:
    """Returns the cuts of a causal language model or a `Backbone`, or refuses to divide it."""
    body = model.get_decoder()
    plan = getattr(body.config, "base_model_tp_plan", None)
    layers = getattr(body, "layers", None)
    if not type(body).__module__.startswith("transformers."):
        raise _refusal(ranks, "it runs code of its own")
    if not plan or layers is None:
        raise _refusal(ranks, f"transformers has no plan for {body.config.model_type}")
    cuts: list[LayerCut] = []
    for index, layer in enumerate(layers):
        for name, block in layer.named_modules(prefix="layers.*"):
            cuts += _block_cuts(name, block, plan, ranks, index)
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    return [
        *cuts,
        LayerCut(head, CutAxis.OUTPUTS, _aligned_runs(head.out_features, ranks)),
        LayerCut(embedding, CutAxis.TOKENS, _aligned_runs(embedding.num_embeddings, ranks)),
    ]


def largest_share(model: Any, ranks: int) -> float:
    """Returns the fraction of a model's weights that the fullest rank holds."""
    cut_of = {
        parameter: cut for cut in plan_cuts(model, ranks) for parameter in cut.layer.parameters()
    }

    def held_bytes(parameter: nn.Parameter, rank: int) -> float:
        if parameter not in cut_of:
            return parameter.nbytes
        shares = cut_of[parameter].shares
        return parameter.nbytes * len(shares[rank]) / shares[-1].stop

    parameters = list(model.parameters())
    held = max(sum(held_bytes(each, rank) for each in parameters) for rank in range(ranks))
    return float(held / sum(parameter.nbytes for parameter in parameters))


def _block_cuts(
    name: str, block: Any, plan: Mapping[str, str], ranks: int, turn: int
) -> Iterator[LayerCut]:
    """Yields the cuts of a module's own children, such as an attention's four projections."""
    if getattr(getattr(block, "gate_up_proj", None), "ndim", None) == 3:
        yield _experts_cut(name, block, ranks, turn)
        return
    by_style: dict[str, dict[str, Any]] = {_BY_OUTPUTS: {}, _BY_INPUTS: {}}
    for child_name, child in block.named_children():
        path = re.sub(r"\.\d+\b", ".*", f"{name}.{child_name}")
        style = plan.get(path)
        if style is not None and style not in _KNOWN_STYLES:
            raise _refusal(ranks, f"transformers divides its {path} as {style!r}")
        if style in by_style:
            by_style[style][child_name] = child
    first, last = by_style[_BY_OUTPUTS], by_style[_BY_INPUTS]
    if not first and not last:
        return
    if len(last) != 1 or not _is_plain(block, [*first.values(), *last.values()]):
        raise _refusal(ranks, f"its {name} is more than a pair of linear layers")
    (output,) = last.values()
    if first.keys() == set(_QKV) and hasattr(block, "head_dim"):
        yield from _attention_cuts(block, output, ranks, turn)
    elif {layer.out_features for layer in first.values()} == {output.in_features}:
        shares = _aligned_runs(output.in_features, ranks, turn, _input_multiple(output))
        yield from (LayerCut(layer, CutAxis.OUTPUTS, shares) for layer in first.values())
        yield LayerCut(output, CutAxis.INPUTS, shares)
    else:
        raise _refusal(ranks, f"its {name} packs several projections in one layer")


def _is_plain(block: Any, layers: Sequence[Any]) -> bool:
    """Returns whether all else that a block holds applies alike to every head or channel."""
    divided = {parameter for layer in layers for parameter in layer.parameters()}
    others = (parameter for parameter in block.parameters() if parameter not in divided)
    harmless_sizes = (1, getattr(block, "head_dim", 1))
    return all(type(layer) in (nn.Linear, QuantizedLinear) for layer in layers) and all(
        parameter.numel() in harmless_sizes for parameter in others
    )


def _attention_cuts(attention: Any, output: Any, ranks: int, turn: int) -> Iterator[LayerCut]:
    size = attention.head_dim
    heads = attention.q_proj.out_features // size
    key_heads = attention.k_proj.out_features // size
    if heads * size != output.in_features or attention.v_proj.out_features != key_heads * size:
        raise _refusal(ranks, "its queries, keys and values differ in size")
    if ranks > heads:
        raise _refusal(ranks, f"it has only {heads} attention heads", "Use fewer ranks")
    shares = head_shares(heads, key_heads, ranks, turn)
    queries = [range(share.heads.start * size, share.heads.stop * size) for share in shares]
    keys = [range(share.key_heads.start * size, share.key_heads.stop * size) for share in shares]
    multiple = _input_multiple(output)
    if any(share.start % multiple for share in queries):
        raise _refusal(
            ranks,
            f"its {output.format_name} weights are stored in blocks of {multiple} inputs, and a "
            f"rank's heads of {size} would end inside one",
            "Use fewer ranks, or another quantization",
        )
    yield LayerCut(attention.q_proj, CutAxis.OUTPUTS, queries)
    yield LayerCut(attention.k_proj, CutAxis.OUTPUTS, keys)
    yield LayerCut(attention.v_proj, CutAxis.OUTPUTS, keys)
    yield LayerCut(output, CutAxis.INPUTS, queries)


def _experts_cut(name: str, experts: Any, ranks: int, turn: int) -> LayerCut:
    """Divides every expert alike, so that the ranks' work is equal whichever a token chooses."""
    has_usual_layout = (
        dict(experts.named_parameters()).keys() == {"gate_up_proj", "down_proj"}
        and getattr(experts, "is_concatenated", True)
        and not getattr(experts, "is_transposed", False)
        and experts.gate_up_proj.shape[1] == 2 * experts.down_proj.shape[2]
        and experts.gate_up_proj.shape[2] == experts.down_proj.shape[1]
    )
    if not has_usual_layout:
        raise _refusal(ranks, f"its {name} are stored in an unusual layout")
    shares = _aligned_runs(experts.down_proj.shape[2], ranks, turn)
    return LayerCut(experts, CutAxis.EXPERT_WIDTH, shares)


def _aligned_runs(width: int, ranks: int, turn: int = 0, multiple: int = 1) -> list[range]:
    """Cuts a width at multiples of `multiple`, and of `_ALIGNMENT` too if it is wide enough."""
    unit = math.lcm(multiple, _ALIGNMENT)
    if width < unit * ranks:
        unit = multiple
    units = math.ceil(width / unit)
    if units < ranks:
        reason = f"one of its layers is only {width} wide"
        if unit > 1:
            reason += f", and is quantized in blocks of {unit}"
        raise _refusal(ranks, reason, "Use fewer ranks")
    shares = runs(units, ranks, turn)
    return [range(share.start * unit, min(share.stop * unit, width)) for share in shares]


def _input_multiple(layer: Any) -> int:
    return input_multiple(layer.format) if isinstance(layer, QuantizedLayer) else 1


def _refusal(
    ranks: int, reason: str, remedy: str = "Remove it, or use `engine: vllm` (`omni-core[vllm]`)"
) -> InputError:
    return InputError(
        f"`tensor_parallel_size: {ranks}` cannot divide this model: {reason}. {remedy}."
    )
