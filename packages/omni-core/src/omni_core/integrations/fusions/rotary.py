"""Fuses RoPE into the QK norms of diffusers' transformers, without restating their attention.

Each processor rotates queries and keys just after it normalizes them. So the stock forward is
called with no tables, and the norms rotate instead. A family says how to read its tables.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from omni_core.api import OmniError, Rope
from omni_core.integrations.class_names import table_name
from omni_core.integrations.fusions.base import AttentionFusion, UnfusableError, bypass, require
from omni_core.integrations.operators import OperatorRunner
from omni_core.integrations.patch import is_patch_entry, parameter_names
from omni_core.internals.torch_modules import children_of, parameter_named
from omni_core.plugin.families import family_table


class RotaryTables(NamedTuple):
    """The cosines and sines of RoPE, each as [batch or 1, sequence, rotated channels]."""

    cos: Tensor
    sin: Tensor
    interleaved: bool
    """Whether each channel turns with its neighbour, and not with its twin in the other half."""

    @classmethod
    def from_pairs(cls, cos: Tensor, sin: Tensor) -> "RotaryTables":
        """Returns interleaved tables, given one cosine and one sine for each pair of channels."""
        cos, sin = (x[..., None].expand(*x.shape, 2).flatten(-2) for x in (cos, sin))
        return cls(cos, sin, interleaved=True)

    def require_fit(self, x: Tensor, head_dim: int) -> None:
        """Gives up on fusing unless the tables fit these tokens.

        Kernels trust these sizes. The stock forward reports or broadcasts any others.
        """
        cos, sin = self.cos, self.sin
        alike = cos.ndim == x.ndim == 3 and cos.shape == sin.shape and cos.device == x.device
        require(alike and x.numel(), "its rotary tables are unusual")
        batch, length, width = cos.shape
        fits = batch in (1, x.shape[0]) and length == x.shape[1] and width % 2 == 0
        require(fits and 0 < width <= head_dim, "its rotary tables do not fit its input")

    def rope(self, x: Tensor, norm: Any) -> Rope:
        """Returns the call that rotates `x`, after an RMSNorm unless `norm` is None."""
        call = Rope(input=x, cos=self.cos, sin=self.sin, interleaved=self.interleaved)
        if norm is not None:
            call.epsilon, call.weight = norm.eps, parameter_named(norm, "weight")
        return call


StreamTables = tuple[RotaryTables, RotaryTables | None]
"""The tables for the main tokens, and those for the text tokens of joint attention."""


class RotaryReader(NamedTuple):
    """An entry of a `fusions` table that says how an attention processor is given its RoPE.

    The processor must skip RoPE when that argument is left out. Its module must have `heads`, and
    the RMSNorms `norm_q` and `norm_k`, with `norm_added_q` and `norm_added_k` for any text tokens.
    """

    argument: str
    """The name of the argument that holds the tables."""
    read: Callable[[Any, Tensor | None], StreamTables]
    """Returns the tables, given that argument and `encoder_hidden_states`."""
    norms_each_head: bool = True
    """False if the QK norms span all heads, and come before the heads are split."""
    padding_argument: str | None = None
    """The name of the mask from which the processor builds its key padding, alike in each block.

    A kernel that needs the padding on the host then waits for it once a step."""


def rotary_reader_of(processor: object) -> RotaryReader | None:
    """Returns the reader that a family lists for this attention processor, if any does."""
    entry = family_table("fusions").get(table_name(type(processor)))
    return entry if isinstance(entry, RotaryReader) else None


@dataclass(frozen=True)
class Rotation:
    """A Rotation is the RoPE that one QK norm is to apply to its output."""

    ops: OperatorRunner
    tables: RotaryTables
    heads: int
    fuses_norm: bool
    """Whether the RoPE kernel does the norm too, which it can for a norm of each head."""

    def apply(self, x: Tensor, norm: Any) -> Tensor:
        """Returns `x` rotated, and first normalized unless `norm` is None."""
        if self.fuses_norm:
            return self.ops.apply(self.tables.rope(x, norm))
        by_head = x.unflatten(2, (self.heads, -1))
        return self.ops.apply(self.tables.rope(by_head, norm)).reshape(x.shape)


PENDING_ROTATIONS: ContextVar[dict[nn.Module, Rotation]] = ContextVar("rotations", default={})  # noqa: B039
"""The rotation that each QK norm of the running attention module has yet to apply."""


class RotaryAttention(AttentionFusion):
    """Runs an attention module's stock forward without its RoPE, which its QK norms then apply."""

    uses = ("rope",)

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        block = self.module
        names_after_x = parameter_names(self.stock_forward)[1:]
        kwargs.update(zip(names_after_x, args, strict=False))
        reader = rotary_reader_of(block.processor)
        if reader is None:
            raise UnfusableError(f"its processor is {type(block.processor).__name__}")
        if kwargs.get(reader.argument) is None:
            return self.unfused(x, **kwargs)

        text = kwargs.get("encoder_hidden_states")
        main_tables, text_tables = reader.read(kwargs.pop(reader.argument), text)
        rotations = self._rotations(ops, reader, main_tables, x, ("norm_q", "norm_k"))
        if text_tables is not None and text is not None:
            text_norms = ("norm_added_q", "norm_added_k")
            rotations |= self._rotations(ops, reader, text_tables, text, text_norms)
        return self.run_rotated(rotations, x, kwargs)

    def padding_source(self, arguments: Mapping[str, Any]) -> Tensor | None:
        reader = rotary_reader_of(self.module.processor)
        if reader is None or reader.padding_argument is None:
            return None
        source: Tensor | None = arguments.get(reader.padding_argument)
        return source

    def run_rotated(
        self, rotations: dict[nn.Module, Rotation], x: Tensor, arguments: dict[str, Any]
    ) -> Any:
        """Runs the module, given what each QK norm is to apply, and arguments with no tables."""
        token = PENDING_ROTATIONS.set(rotations)
        try:
            output = self.unfused(x, **arguments)
        finally:
            PENDING_ROTATIONS.reset(token)
        if rotations:  # Each norm removes its entry as it runs.
            raise OmniError(
                f"{type(self.module).__name__} skipped a norm that was to apply its RoPE."
            )
        return output

    def _rotations(
        self,
        ops: OperatorRunner,
        reader: RotaryReader,
        tables: RotaryTables,
        tokens: Tensor,
        norm_names: Sequence[str],
    ) -> dict[nn.Module, Rotation]:
        """Returns what each QK norm of one stream of tokens is to apply."""
        heads = self.module.heads
        rotation = Rotation(ops, tables, heads, fuses_norm=reader.norms_each_head)
        layers = children_of(self.module)
        norms = [bypass(layers.get(name), "RMSNorm") for name in norm_names]
        for norm in norms:
            require(is_patch_entry(norm.forward), "its QK norms are not optimized")
        width = min(rms_norm_shape(norm)[-1] for norm in norms)
        tables.require_fit(tokens, width if reader.norms_each_head else width // heads)
        return dict.fromkeys(norms, rotation)


def rms_norm_shape(layer: Any) -> Sequence[int]:
    """Returns the shape that torch's RMSNorm, or diffusers', normalizes over.

    It gives up on fusing the call if our operators cannot express the layer.
    """
    is_plain = layer.eps is not None and parameter_named(layer, "bias") is None
    require(is_plain, "its norm has a bias, or no epsilon")
    shape: Sequence[int] = layer.normalized_shape if isinstance(layer, nn.RMSNorm) else layer.dim
    return shape
