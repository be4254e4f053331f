"""Defines the fusion: a patch that does a block's work through our operators, when that is safe."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from omni_core.api import Convolution, GroupNorm, OmniError
from omni_core.api.graphs import is_capturing
from omni_core.integrations.class_names import is_stock, table_name
from omni_core.integrations.operators import CompiledOperatorRunner, OperatorRunner
from omni_core.integrations.patch import Patch, Routing, is_patch_entry, parameter_names
from omni_core.integrations.sdpa import AttentionScope
from omni_core.internals.kernel_modes import is_any_autocast_enabled
from omni_core.internals.torch_modules import has_custom_convolution, is_hooked, weight_and_bias
from omni_core.internals.torch_pytree import tree_leaves
from omni_core.kernels import custom_ops
from omni_core.kernels.tolerances import difference
from omni_core.plugin import Host
from omni_core.weights.quantized.layers import QuantizedLayer

# Fusions restate the arithmetic of these releases' blocks. With any other release, and for a class
# from any other package, each block is compared with its stock forward on first use.
TESTED_DIFFUSERS = ("0.43.",)
DIFFUSERS_IS_TESTED = (Host().version("diffusers") or "").startswith(TESTED_DIFFUSERS)

# A kernel may round its input to 8 bits, where the least difference can move a value a whole step.
_REQUANTIZING_ERROR = 0.01

UNKNOWN_ARGUMENTS = "it was called with arguments that the fusion does not know"


class UnfusableError(Exception):
    """Raised by `fused` to have the stock forward run instead, so before it changes anything."""


class PatchChildren(NamedTuple):
    """An entry of a `fusions` table that patches the module's children of exactly one class."""

    child_class: type[nn.Module]
    patch: type[Patch]


class Fusion(Patch):
    """A Fusion restates a block's forward in our operators, and falls back on the stock forward."""

    operator = "convolution"
    uses: ClassVar[tuple[str, ...]] = ("convolution",)
    """It runs if the platform has a kernel for any of these operators."""
    remembers_unserved: ClassVar[bool] = False
    """Set if `is_served` counts nothing, and gives one answer for inputs that are alike."""

    def __init__(self, module: nn.Module, role: str, routing: Routing) -> None:
        super().__init__(module, role, routing)
        self.is_stock_block = is_stock(type(module))
        self.is_trusted: bool | None = None
        """Whether it gives the stock forward's result. That is unknown until its first call."""
        self._last_unserved: object = None

    def refresh(self, routing: Routing) -> None:
        super().refresh(routing)
        self._last_unserved = None

    def fused(self, ops: OperatorRunner, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Does the block's work through `ops`. The other arguments are the stock forward's."""
        raise NotImplementedError

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        """Does the block's work when it cannot be fused."""
        return self.stock(*args, **kwargs)

    def is_served(self, ops: OperatorRunner, x: Tensor) -> bool:
        """Returns whether a kernel would do any of the block's work on this input."""
        return ops.serves_any(self.uses)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not args and (first_name := parameter_names(self.stock_forward)[0]) in kwargs:
            args = (kwargs.pop(first_name),)
        try:
            if not args or not isinstance(args[0], Tensor):
                raise UnfusableError("its input was not passed first")
            x, kind = args[0], None
            if self.remembers_unserved and not x.is_nested:
                kind = (x.shape, x.dtype, x.device, is_any_autocast_enabled())
            if kind is None or kind != self._last_unserved:
                ops = OperatorRunner(self, x)
                # Where only torch would run, the stock forward does, and gives its exact result.
                if self.is_served(ops, x):
                    if not self.is_trusted:
                        self._require_trust(ops, args, kwargs)
                    return self.fused(ops, *args, **kwargs)
                self._last_unserved = kind
        except UnfusableError as reason:
            self.not_routed(str(reason), self.uses[0])
        return self.unfused(*args, **kwargs)

    def compiled(self, *args: Any, **kwargs: Any) -> Any:
        """Fuses only blocks of convolutions, since the compiler fuses other operators itself."""
        x = args[0] if args else None
        if (
            self.uses[0] == "convolution"
            and isinstance(x, Tensor)
            and (self._is_tested() or self.is_trusted)
            and custom_ops.applies(x, *self.module.parameters())
            and self.routing.serves("convolution", x)
        ):
            try:
                return self.fused(CompiledOperatorRunner(self), *args, **kwargs)
            except UnfusableError:
                pass
        return super().compiled(*args, **kwargs)

    def _is_tested(self) -> bool:
        """Returns whether our tests have compared the fusion with this very block's code."""
        return DIFFUSERS_IS_TESTED and self.is_stock_block

    def _require_trust(
        self, ops: OperatorRunner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Gives up on fusing unless the fusion is right for this block, which is decided once."""
        if self.is_trusted is None:
            may_compare = not is_capturing(ops.input_problem.device_type)
            require(self._is_tested() or may_compare, "it was first called in a graph's capture")
            self.is_trusted = self._is_tested() or self._matches_stock(ops, args, kwargs)
        if not self.is_trusted:
            culprit = "this release of diffusers" if self.is_stock_block else "its own forward"
            raise UnfusableError(f"{culprit} computes the block differently")

    def _matches_stock(
        self, ops: OperatorRunner, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        def trial(forward: Callable[..., Any]) -> list[Any]:
            # Video blocks write to the lists that they are given.
            copies = {name: _copy_if_list(value) for name, value in kwargs.items()}
            leaves = tree_leaves(forward(*map(_copy_if_list, args), **copies))
            return [leaf for leaf in leaves if leaf is not None]

        try:
            outputs = trial(partial(self.fused, ops))
        except (AttributeError, KeyError, TypeError, OmniError):
            return False
        pairs = zip(outputs, trial(self.unfused), strict=True)
        is_quantized = any(isinstance(layer, QuantizedLayer) for layer in self.module.modules())
        allowance = _REQUANTIZING_ERROR if is_quantized else 0.0
        return not any(difference(*pair, allowance=allowance) for pair in pairs)


class AttentionFusion(Fusion, AttentionScope):
    """A fusion for an attention module, whose attention is routed even when it runs unfused."""

    operator = "attention"

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return self.run_routed(self.stock, *args, **kwargs)


def _copy_if_list(value: object) -> object:
    return list(value) if isinstance(value, list) else value


def require(condition: object, reason: str) -> None:
    """Gives up on fusing this call unless the condition holds. `explain` shows the reason."""
    if not condition:
        raise UnfusableError(reason)


def require_plain(*weights: Tensor | None) -> None:
    """Gives up on fusing if a weight is of a tensor subclass, which may define its own product."""
    is_plain = all(weight is None or type(weight) in (Tensor, nn.Parameter) for weight in weights)
    require(is_plain, "one of its weights is of a tensor subclass")


def bypass(layer: Any, *class_names: str) -> Any:
    """Returns a layer whose work the fusion is about to do without calling it.

    It gives up on fusing the call unless the layer has no hook, and is of one of these classes,
    which are named as in a family's table.
    """
    layer_class: Any = type(layer)
    if table_name(layer_class) not in class_names:
        raise UnfusableError(f"it holds a {layer_class.__module__}.{layer_class.__name__}")
    if is_hooked(layer, ignoring=is_patch_entry):
        raise UnfusableError("one of its layers has a hook")
    return layer


def bypass_dropout(layer: Any) -> None:
    """Gives up on fusing the call unless the layer is a Dropout that would do nothing."""
    require(not (bypass(layer, "Dropout").training and layer.p), "its dropout is active")


def is_ordinary(layer: nn.Conv2d | nn.Conv3d) -> bool:
    """Returns whether the convolution operator can express what this layer does."""
    return (
        layer.groups == 1
        and set(layer.dilation) == {1}
        and layer.stride[-2] == layer.stride[-1]
        and layer.padding_mode == "zeros"
        and not isinstance(layer.padding, str)
        and not has_custom_convolution(layer)
    )


def require_batch(x: Tensor, weight: Tensor) -> None:
    """Leaves it to torch to handle, or to report, any input but an ordinary batch for `weight`."""
    shape, weight_shape = x.shape, weight.shape
    if len(shape) != len(weight_shape) or shape[1] != weight_shape[1] or 0 in shape:
        raise UnfusableError("its input is not a batch with the expected channels")


def group_norm(layer: Any) -> GroupNorm:
    """Returns the description of a stock GroupNorm, to be fused into a convolution."""
    bypass(layer, "GroupNorm")
    weight, bias = weight_and_bias(layer)
    return GroupNorm(groups=layer.num_groups, epsilon=layer.eps, weight=weight, bias=bias)


def conv2d(layer: Any, x: Tensor, **fused: Any) -> Convolution:
    """Returns the call that a stock Conv2d would make, with further fields set from `fused`."""
    require(is_ordinary(layer), "its convolution is grouped, dilated or not zero-padded")
    weight, bias = weight_and_bias(layer)
    require_batch(x, weight)
    rows, columns = layer.padding
    fused.setdefault("padding", (columns, columns, rows, rows))
    return Convolution(input=x, weight=weight, bias=bias, stride=layer.stride[0], **fused)


def pointwise(weight: Tensor, bias: Tensor | None, x: Tensor, **fused: Any) -> Convolution:
    """Returns the call that applies a linear layer to each pixel, as a 1x1 convolution."""
    require_plain(weight, bias)
    weight = weight.view(*weight.shape, 1, 1)
    require_batch(x, weight)
    return Convolution(input=x, weight=weight, bias=bias, **fused)
