"""Leaves a rank with its share of a language model, whose stock forward still gives the whole.

The shares are plain tensors, which kernels and graphs take as they are. Hooks on the layers add up
the ranks' results. The fused decoder calls no such layer, and so adds them up itself.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.distributed.language_plan import CutAxis, LayerCut, plan_cuts
from omni_core.integrations.decoding.division import Division
from omni_core.mesh.rank_group import RankGroup
from omni_core.weights.memory.heap import trim
from omni_core.weights.memory.pages import release
from omni_core.weights.quantized.layers import QuantizedLayer
from omni_core.weights.quantized.slicing import slice_inputs, slice_outputs


@torch.no_grad()
def divide_language_model(model: Any, ranks: RankGroup) -> None:
    """Drops all but this rank's share of a causal language model or a `Backbone`, on the host."""
    if ranks.size == 1:
        return
    *cuts, head, embedding = plan_cuts(model, ranks.size)
    for cut in cuts:
        _keep_share(cut, ranks)
    _divide_vocabulary(head, embedding, ranks)
    for module in model.modules():
        if hasattr(module, "num_key_value_groups"):  # A repeated KV head has fewer readers.
            module.num_key_value_groups = module.q_proj.out_features // module.k_proj.out_features
    division = Division(ranks, [len(share) for share in head.shares])
    head.layer.register_forward_hook(lambda layer, inputs, logits: division.whole_logits(logits))
    division.attach(model)
    trim()


def _keep_share(cut: LayerCut, ranks: RankGroup) -> None:
    layer, share = cut.layer, cut.shares[ranks.rank]
    if cut.axis is CutAxis.OUTPUTS:
        _keep_outputs(layer, share)
        return
    if cut.axis is CutAxis.EXPERT_WIDTH:
        _keep_expert_width(layer, share)
    else:
        _keep_inputs(layer, share)
        if ranks.rank > 0:  # The sum must have it only once.
            layer.bias = None
    layer.register_forward_hook(lambda layer, inputs, output: ranks.sum(output.contiguous()))


def _divide_vocabulary(head: LayerCut, embedding: LayerCut, ranks: RankGroup) -> None:
    """Divides the output head and the embedding, which stay tied if they were."""
    table, tokens = embedding.layer, embedding.shares[ranks.rank]
    is_tied = _address(head.layer) == _address(table)
    _keep_outputs(head.layer, head.shares[ranks.rank])
    if not is_tied:
        _keep_rows(table, tokens)
    elif isinstance(table, QuantizedLayer):
        table.share_quantized(head.layer)
    else:
        table.weight = head.layer.weight
    table.num_embeddings = len(tokens)
    table.padding_idx = None  # It matters only to training, and may be another rank's token.
    table.forward = partial(_embed, table.forward, tokens, ranks)


def _embed(stock: Any, tokens: range, ranks: RankGroup, ids: Tensor) -> Tensor:
    """Looks up this rank's tokens. All other ranks give zeros for those, so the sum is exact."""
    rows = ids - tokens.start
    held_rows = rows.clamp(0, len(tokens) - 1)
    return ranks.sum(stock(held_rows).masked_fill((rows != held_rows)[..., None], 0))


def _keep_outputs(layer: Any, share: range) -> None:
    _keep_rows(layer, share)
    if layer.bias is not None:
        layer.bias = _part(layer.bias, layer.bias[share.start : share.stop])
    layer.out_features = len(share)


def _keep_rows(layer: Any, share: range) -> None:
    if isinstance(layer, QuantizedLayer):
        _replace_quantized(layer, slice_outputs(layer.quantized, share))
    else:
        layer.weight = _part(layer.weight, layer.weight[share.start : share.stop])


def _keep_inputs(layer: Any, share: range) -> None:
    if isinstance(layer, QuantizedLayer):
        _replace_quantized(layer, slice_inputs(layer.quantized, share))
    else:
        layer.weight = _part(layer.weight, layer.weight[:, share.start : share.stop])
    layer.in_features = len(share)


def _keep_expert_width(experts: Any, share: range) -> None:
    inner = slice(share.start, share.stop)
    gate_and_up = experts.gate_up_proj.unflatten(1, (2, -1))[:, :, inner].flatten(1, 2)
    experts.gate_up_proj = _part(experts.gate_up_proj, gate_and_up)
    experts.down_proj = _part(experts.down_proj, experts.down_proj[:, :, inner])
    experts.intermediate_dim = len(share)


def _part(whole: Tensor, view: Tensor) -> nn.Parameter:
    """Returns a copy of part of a weight, and gives back the pages that were read of its file."""
    part = view.clone(memory_format=torch.contiguous_format)
    release(whole)
    return nn.Parameter(part, requires_grad=False)


def _replace_quantized(layer: QuantizedLayer, part: Any) -> None:
    for tensor in layer.quantized.tensors.values():
        release(tensor)
    layer.set_quantized(part)


def _address(layer: Any) -> int:
    if isinstance(layer, QuantizedLayer):
        return next(iter(layer.quantized.tensors.values())).data_ptr()
    return int(layer.weight.data_ptr())
