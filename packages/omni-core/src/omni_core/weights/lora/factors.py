"""Turns the tensors that a file has for one layer into a term, by its trainer's conventions."""

from collections.abc import Mapping

import torch
from torch import Tensor

from omni_core.plugin.errors import InputError
from omni_core.weights.lora import keys
from omni_core.weights.lora.peft_config import LayerConfig
from omni_core.weights.lora.terms import LoraTerm, Magnitude, ProductTerm, Term

MAX_GAIN = 1e6
_MAX_SIDE = 2**24
_LOHA = frozenset({"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"})
_LOKR = [
    frozenset(first + second)
    for first in (("lokr_w1",), ("lokr_w1_a", "lokr_w1_b"))
    for second in (("lokr_w2",), ("lokr_w2_a", "lokr_w2_b"), ("lokr_w2_a", "lokr_w2_b", "lokr_t2"))
]


def weight_term(layer: str, tensors: Mapping[str, Tensor], config: LayerConfig) -> Term:
    """Returns what a layer's factors add to its weight. `tensors` has them by their roles."""
    roles = tensors.keys() & keys.FACTORS
    if roles - {"mid"} == {"down", "up"}:
        down = tensors["down"]
        if "mid" in roles:
            down = _with_core(layer, tensors["mid"], down)
        return _low_rank(layer, tensors["up"], down, _gain(layer, tensors, config, _rank(down)))
    if roles == {"embedding_down", "embedding_up"}:
        up, down = tensors["embedding_up"], tensors["embedding_down"]
        term = _low_rank(layer, up, down, _gain(layer, tensors, config, _rank(down)))
        return LoraTerm(term.gain, down.flatten(1).T, up.flatten(1).T)
    if roles in (_LOHA, _LOHA | {"hada_t1", "hada_t2"}):
        return _loha(layer, tensors, config)
    if roles in _LOKR:
        return _lokr(layer, tensors, config)
    held = keys.a_few(tensors.keys() - keys.DIFFERENCES)
    raise InputError(f"{layer} has {held}, but no pair of factors. Save it again.")


def magnitude_of(
    layer: str, tensors: Mapping[str, Tensor], config: LayerConfig
) -> Magnitude | None:
    """Returns the norms that a layer of a DoRA must have, or None for any other layer."""
    if "magnitude" in tensors and "dora_scale" in tensors:
        raise InputError(f"{layer} has two DoRA magnitudes. Save one adapter to a file.")
    if "magnitude" in tensors:
        dim = 1 if "embedding_up" in tensors else 0  # An embedding's outputs are its columns.
        return Magnitude(tensors["magnitude"].flatten().float(), dim, blends=False)
    if "dora_scale" in tensors:
        # kohya's shape tells the axis: [outputs, 1] or [1, inputs], with more ones for a kernel.
        norms = tensors["dora_scale"]
        is_by_input = norms.dim() > 1 and len(norms) == 1 and norms.numel() > 1
        return Magnitude(norms.flatten().float(), int(is_by_input), blends=True)
    if config.uses_dora:
        raise InputError(
            f"Its configuration says DoRA (`use_dora`), but {layer} has no magnitude. Use the "
            "configuration that was saved with these weights."
        )
    return None


def _loha(layer: str, tensors: Mapping[str, Tensor], config: LayerConfig) -> ProductTerm:
    first = _matrix(layer, tensors, "hada_w1", core="hada_t1")
    second = _matrix(layer, tensors, "hada_w2", core="hada_t2")
    if first.shape != second.shape:
        raise InputError(
            f"The two halves of {layer} have the shapes {list(first.shape)} and "
            f"{list(second.shape)}. Save it again."
        )
    gain = _gain(layer, tensors, config, _rank(tensors["hada_w1_b"]))
    return ProductTerm.of(gain, first, second, is_kronecker=False)


def _lokr(layer: str, tensors: Mapping[str, Tensor], config: LayerConfig) -> Term:
    first = _matrix(layer, tensors, "lokr_w1", core="lokr_t1")
    second = _matrix(layer, tensors, "lokr_w2", core="lokr_t2")
    if max(a * b for a, b in zip(first.shape, second.shape, strict=True)) > _MAX_SIDE:
        raise InputError(f"The factors of {layer} make a matrix that no model has. Save it again.")
    downs = [tensors[role] for role in ("lokr_w2_b", "lokr_w1_b") if role in tensors]
    if downs:
        gain = _gain(layer, tensors, config, _rank(downs[0]))
    else:
        # Two full matrices have no rank. LyCORIS then ignores alpha, but PEFT does not.
        gain = _checked_gain(layer, config.gain(None)) if config.is_lokr else 1.0
    product = ProductTerm.of(gain, first, second, is_kronecker=True)
    if config.is_lokr and "lokr_w2" in tensors and tensors["lokr_w2"].dim() == 3:
        # For a Conv1d, PEFT takes the product along other axes, and trains with that.
        scattered = torch.kron(first.matrix(slice(None)), tensors["lokr_w2"].float())
        return LoraTerm(gain, scattered.reshape(product.shape))
    return product


def _matrix(layer: str, tensors: Mapping[str, Tensor], name: str, core: str) -> LoraTerm:
    """Returns one side of a LyCORIS product, which is whole, of low rank, or in Tucker's form."""
    if name in tensors:
        whole = tensors[name]
        if whole.dim() < 2:
            raise InputError(f"The {name} of {layer} is not a matrix. Save it again.")
        return LoraTerm(1.0, whole.flatten(1))
    up, down = tensors[f"{name}_a"], tensors[f"{name}_b"]
    if core in tensors:
        up, down = up.transpose(0, -1), _with_core(layer, tensors[core], down)
    _low_rank(layer, up, down, 1.0)
    return LoraTerm(1.0, up.flatten(1), down.flatten(1))


def _with_core(layer: str, core: Tensor, down: Tensor) -> Tensor:
    """Returns a convolution's down factor, from Tucker's core and a factor that has no kernel."""
    if min(core.dim(), down.dim()) < 2 or core.shape[1] != len(down):
        raise _mismatch(layer, core, down)
    return torch.einsum("ij...,jk->ik...", core.double(), down.flatten(1).double()).float()


def _low_rank(layer: str, up: Tensor, down: Tensor, gain: float) -> LoraTerm:
    if min(down.dim(), up.dim()) < 2 or not up.shape[1] == up.shape[1:].numel() == len(down):
        raise _mismatch(layer, up, down)
    return LoraTerm(gain, up, down)


def _mismatch(layer: str, left: Tensor, right: Tensor) -> InputError:
    return InputError(
        f"The factors of {layer}, {list(left.shape)} and {list(right.shape)}, do not multiply. "
        "Save it again."
    )


def _rank(down: Tensor) -> int:
    return down.shape[:1].numel()


def _gain(layer: str, tensors: Mapping[str, Tensor], config: LayerConfig, rank: int) -> float:
    gain = float(tensors["alpha"]) / rank if "alpha" in tensors else config.gain(rank)
    return _checked_gain(layer, gain)


def _checked_gain(layer: str, gain: float) -> float:
    if not abs(gain) <= MAX_GAIN:  # Written so that NaN is refused too.
        raise InputError(f"The alpha of {layer} is {gain:g} times its rank. Save it again.")
    return gain
