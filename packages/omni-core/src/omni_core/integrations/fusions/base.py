"""Patches that do a block's work through our operators, when that is safe."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.modules import module as global_hooks
from torch.utils._pytree import tree_leaves

from omni_core.api import Convolution, GroupNorm
from omni_core.integrations.operators import CompiledOperators, Operators
from omni_core.integrations.patch import Patch, is_ours
from omni_core.kernels import custom_ops
from omni_core.kernels.selection import difference
from omni_core.plugin import Host

# Fusions restate the arithmetic of these releases' blocks. With any other, each block is compared
# with its stock forward on first use.
TESTED_DIFFUSERS = ("0.43.",)
DIFFUSERS_IS_TESTED = (Host().version("diffusers") or "").startswith(TESTED_DIFFUSERS)

UNKNOWN_ARGUMENTS = "it was called with arguments that the fusion does not know"


class UnfusableError(Exception):
    """Raised by `fused`, before it changes anything, to have the stock forward run."""


class Fusion(Patch):
    operator = "convolution"
    uses: ClassVar[tuple[str, ...]] = ("convolution",)
    """It runs if the platform has a kernel for any of these operators."""
    trusted: bool | None = None

    def fused(self, run: Operators, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Takes the stock forward's arguments, after `run`."""
        raise NotImplementedError

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return self.stock(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if not args or not isinstance(args[0], Tensor):
                raise UnfusableError("its input was not passed first")
            run = Operators(self, args[0])
            # Where only torch would run, the stock forward does, and gives exactly its own result.
            if run.serves_any(self.uses):
                if self.trusted is None:
                    self.trusted = DIFFUSERS_IS_TESTED or self._matches_stock(run, args, kwargs)
                if not self.trusted:
                    raise UnfusableError("this release of diffusers computes the block differently")
                return self.fused(run, *args, **kwargs)
        except UnfusableError as reason:
            self.not_routed(str(reason), self.uses[0])
        return self.unfused(*args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """The compiler fuses the other operators itself, so only convolutions are kept."""
        x = args[0] if args else None
        if (
            self.uses[0] == "convolution"
            and isinstance(x, Tensor)
            and (DIFFUSERS_IS_TESTED or self.trusted)
            and custom_ops.applies(x, *self.module.parameters())
            and self.routing.serves("convolution", x)
        ):
            try:
                return self.fused(CompiledOperators(self), *args, **kwargs)
            except UnfusableError:
                pass
        return super().compiled(*args, **kwargs)

    def _matches_stock(self, run: Operators, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        def trial(forward: Any) -> Any:
            # Video blocks write to the lists that they are given.
            copies = {name: _copy(value) for name, value in kwargs.items()}
            return forward(*map(_copy, args), **copies)

        try:
            output = trial(partial(self.fused, run))
        except (AttributeError, KeyError, TypeError):
            return False
        pairs = zip(tree_leaves(output), tree_leaves(trial(self.unfused)), strict=True)
        return not any(difference(*pair) for pair in pairs)


def _copy(value: object) -> object:
    return list(value) if isinstance(value, list) else value


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnfusableError(reason)


def stock_name(kind: type) -> str | None:
    stock = kind.__module__.startswith(("torch.nn.modules.", "diffusers."))
    return kind.__name__ if stock else None


def bypass(layer: Any, *class_names: str) -> Any:
    """Returns a layer whose forward may be skipped: one of these stock classes, and unhooked."""
    kind: Any = type(layer)
    if stock_name(kind) not in class_names:
        raise UnfusableError(f"it holds a {kind.__module__}.{kind.__name__}")
    if is_hooked(layer):
        raise UnfusableError("one of its layers has a hook")
    return layer


def is_hooked(layer: nn.Module) -> bool:
    own = layer.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or ("forward" in own and not is_ours(own["forward"]))
    )


def bypass_dropout(layer: Any) -> None:
    require(not (bypass(layer, "Dropout").training and layer.p), "its dropout is active")


def weight_and_bias(layer: Any) -> tuple[Any, Any]:
    try:  # A module's attribute lookup is slow enough to show in a small model's step.
        return layer._parameters["weight"], layer._parameters["bias"]
    except KeyError:
        return layer.weight, layer.bias


def group_norm(layer: Any) -> GroupNorm:
    bypass(layer, "GroupNorm")
    weight, bias = weight_and_bias(layer)
    return GroupNorm(groups=layer.num_groups, epsilon=layer.eps, weight=weight, bias=bias)


def check_input(x: Tensor, weight: Tensor) -> None:
    """Leaves it to torch to handle, or to report, anything but an ordinary batch."""
    given, expected = x.shape, weight.shape
    if len(given) != len(expected) or given[1] != expected[1] or 0 in given:
        raise UnfusableError("its input is not a batch with the expected channels")


def conv2d(layer: Any, x: Tensor, **fused: Any) -> Convolution:
    """The call that a stock Conv2d would make."""
    require(is_ordinary(layer), "its convolution is grouped, dilated or not zero-padded")
    weight, bias = weight_and_bias(layer)
    check_input(x, weight)
    rows, columns = layer.padding
    fused.setdefault("padding", (columns, columns, rows, rows))
    return Convolution(input=x, weight=weight, bias=bias, stride=layer.stride[0], **fused)


def pointwise(weight: Tensor, bias: Tensor | None, x: Tensor, **fused: Any) -> Convolution:
    """A linear layer, as a 1x1 convolution."""
    weight = weight.view(*weight.shape, 1, 1)
    check_input(x, weight)
    return Convolution(input=x, weight=weight, bias=bias, **fused)


def is_ordinary(layer: nn.Conv2d | nn.Conv3d) -> bool:
    return (
        layer.groups == 1
        and set(layer.dilation) == {1}
        and layer.stride[-2] == layer.stride[-1]
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and "_conv_forward" not in layer.__dict__  # Recipes for seamless textures replace it.
    )
