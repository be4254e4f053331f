"""Makes one call of a denoiser serve several batches, each at its own timestep."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from omni_core.integrations.class_names import table_name
from omni_core.internals.torch_pytree import tree_flatten, tree_unflatten

_MERGING_MODELS = {"UNet2DModel", "UNet2DConditionModel", "DiTTransformer2DModel"}
"""Each tensor that these are given has a row for each sample, and their rows never mix."""


def merging_denoiser(pipeline: Any) -> str | None:
    """Returns the name of the pipeline's denoiser, if one call of it can serve several batches."""
    for name in ("unet", "transformer"):
        if table_name(type(getattr(pipeline, name, None))) in _MERGING_MODELS:
            return name
    return None


@dataclass(eq=False)
class DenoiserCall:
    """A DenoiserCall is a call that a pipeline has asked for, and that may not be made yet."""

    denoiser: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    companions: Sequence["DenoiserCall"] = field(default=(), init=False)
    """Other batches' calls, which are to be made together with this one."""
    output: Any = field(default=None, init=False)

    def can_merge_with(self, other: "DenoiserCall") -> bool:
        """Returns whether the two differ only in their rows."""
        form = self._form()
        return form is not None and form == other._form()

    def result(self) -> Any:
        """Returns the denoiser's output, and calls it unless a companion has done so."""
        if self.output is None and self.companions:
            try:
                _call_together([self, *self.companions])
            except Exception:  # Each then makes its own call, so only the one at fault fails.
                self.output = None
        if self.output is None:
            return self.denoiser(*self.args, **self.kwargs)
        return self.output

    @property
    def rows(self) -> int:
        """How many latents it has. With guidance, that is two for each sample."""
        return len(self.args[0])

    def leaves(self) -> Iterator[Any]:
        """Yields its arguments one by one, with a shared timestep repeated for each row."""
        for leaf in tree_flatten((self.args, self.kwargs))[0]:
            is_shared = isinstance(leaf, Tensor) and leaf.ndim == 0
            yield leaf.expand(self.rows) if is_shared else leaf

    def _form(self) -> object:
        """Returns all about it but its rows, or None if some argument is not made of rows."""
        if not self.args:
            return None
        form: list[object] = [self.denoiser, tree_flatten((self.args, self.kwargs))[1]]
        for leaf in self.leaves():
            if isinstance(leaf, Tensor) and len(leaf) == self.rows:
                form.append((leaf.shape[1:], leaf.dtype, leaf.device))
            elif isinstance(leaf, bool | int | float | None):
                form.append(leaf)
            else:
                return None
        return form


class PausingDenoiser(nn.Module):
    """A PausingDenoiser stands for a denoiser in one batch's copy of a pipeline."""

    def __init__(self, denoiser: nn.Module, pause: Callable[[DenoiserCall], None]) -> None:
        super().__init__()
        self.denoiser = denoiser
        self._pause = pause

    def __getattr__(self, name: str) -> Any:
        denoiser = super().__getattr__("denoiser")
        return denoiser if name == "denoiser" else getattr(denoiser, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Offers the call to the other batches, and returns its output."""
        call = DenoiserCall(self.denoiser, args, kwargs)
        self._pause(call)
        return call.result()


def _call_together(calls: Sequence[DenoiserCall]) -> None:
    """Calls the denoiser once on all the rows, and gives each call its share of the output."""
    first = calls[0]
    device = first.args[0].device
    merged = [
        # A model moves a lone timestep to its device, but not a row of them.
        torch.cat(leaves).to(device) if isinstance(leaves[0], Tensor) else leaves[0]
        for leaves in zip(*(call.leaves() for call in calls), strict=True)
    ]
    args, kwargs = tree_unflatten(merged, tree_flatten((first.args, first.kwargs))[1])
    output = first.denoiser(*args, **kwargs)
    for call, share in zip(calls, output[0].split([call.rows for call in calls]), strict=True):
        call.output = (share,) if isinstance(output, tuple) else type(output)(share)
