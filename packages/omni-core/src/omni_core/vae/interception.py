"""Gives a VAE kernel each tile of diffusers' own tiling, which calls the VAE's networks directly.

To decode a tile, diffusers calls `post_quant_conv` and then `decoder`. To encode one, it calls
`encoder` and then `quant_conv`. While its loop runs, the network's stand-in does the work of both
on the kernel, and the convolution's stand-in passes the tile on unchanged. So the tiles' places and
their blending stay the library's.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from omni_core.internals.torch_modules import unwrapped
from omni_core.internals.vae import keeps_frames_in_layers, tiled_methods
from omni_core.vae.chain import Function

_ABSENT = object()


class NotInterceptableError(Exception):
    """The VAE does not run each tile through its network and its convolution in one go."""


class NetworkInterceptor:
    """Runs one call of a VAE's method, with each use of its network sent to `run_tile`."""

    def __init__(
        self,
        vae: Any,
        decodes: bool,
        run_tile: Callable[[Tensor, Function, Mapping[str, Any]], Tensor],
    ) -> None:
        """`run_tile` takes a tile, the library's function for a tile, and the conditioning."""
        self._vae = vae
        self._decodes = decodes
        self._run_tile = run_tile
        self._network_name = "decoder" if decodes else "encoder"
        self._quantizer_name = "post_quant_conv" if decodes else "quant_conv"
        self._network = getattr(vae, self._network_name, None)
        self._quantizer = getattr(vae, self._quantizer_name, None)
        self._tile_count = 0
        self._handed_over: Tensor | None = None
        """The tensor that one stand-in has returned, and that the other must be given next."""
        self.may_have_tiled = not tiled_methods(vae)
        """False if the method is known to have left the picture whole."""

    def run(self, method: Callable[[], Any]) -> Any:
        """Returns the method's result, or raises `NotInterceptableError`."""
        if self._network is None:
            raise NotInterceptableError
        stand_ins: dict[str, object] = {
            self._network_name: _StandIn(self._network, self._call_network)
        }
        if self._quantizer is not None:
            stand_ins[self._quantizer_name] = _StandIn(self._quantizer, self._call_quantizer)
        for name in tiled_methods(self._vae):
            stand_ins[name] = partial(self._call_tiled_method, getattr(self._vae, name))
        with _shadowing(self._vae, stand_ins):
            output = method()
        if self._handed_over is not None or not self._tile_count:
            raise NotInterceptableError
        return output

    def _call_tiled_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.may_have_tiled = True
        return method(*args, **kwargs)

    def _call_quantizer(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            raise NotInterceptableError
        if self._decodes:
            self._hand_over(x)
        else:
            self._take_over(x)
        return x

    def _call_network(self, *args: Any, **kwargs: Any) -> Tensor:
        if not args or _carries_frames(args, kwargs) or keeps_frames_in_layers(self._vae):
            raise NotInterceptableError
        tile, *other_arguments = args
        network: Any = self._network
        quantizer = self._quantizer

        def stock(x: Tensor) -> Tensor:
            if quantizer is not None and self._decodes:
                x = quantizer(x)
            result = network(x, *other_arguments, **kwargs)
            if not isinstance(result, Tensor):
                raise NotInterceptableError
            output: Tensor = result
            if quantizer is not None and not self._decodes:
                output = quantizer(output)
            return output

        if quantizer is not None and self._decodes:
            self._take_over(tile)
        arguments = inspect.signature(unwrapped(network).forward).bind(*args, **kwargs)
        # The kernel must find the real modules.
        real_modules = dict.fromkeys((self._network_name, self._quantizer_name), _ABSENT)
        with _shadowing(self._vae, real_modules):
            output = self._run_tile(tile, stock, conditioning_of(arguments))
        self._tile_count += 1
        if quantizer is not None and not self._decodes:
            self._hand_over(output)
        return output

    def _hand_over(self, x: Tensor) -> None:
        if self._handed_over is not None:
            raise NotInterceptableError
        self._handed_over = x

    def _take_over(self, x: Tensor) -> None:
        if x is not self._handed_over:
            raise NotInterceptableError
        self._handed_over = None


class _StandIn:
    """Has a module's attributes, and another function in place of its call."""

    def __init__(self, module: object, function: Callable[..., Any]) -> None:
        self._module = module
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def conditioning_of(arguments: inspect.BoundArguments) -> dict[str, Any]:
    """Returns the arguments, after the input, that could change what a VAE computes."""
    parameters = arguments.signature.parameters
    conditioning = {}
    for name, value in list(arguments.arguments.items())[1:]:
        if name != "return_dict" and value is not None and value is not parameters[name].default:
            conditioning[name] = value
    return conditioning


def _carries_frames(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Returns whether a network is given a cache, through which a video's chunks are linked."""
    has_container = any(isinstance(value, list | dict) for value in (*args, *kwargs.values()))
    return has_container or any("cache" in name for name in kwargs)


@contextmanager
def _shadowing(instance: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Sets entries of an instance's dictionary, which hide its methods and its submodules."""

    def assign(values: Mapping[str, object]) -> None:
        for name, value in values.items():
            if value is _ABSENT:
                vars(instance).pop(name, None)
            else:
                vars(instance)[name] = value

    previous = {name: vars(instance).get(name, _ABSENT) for name in attributes}
    assign(attributes)
    try:
        yield
    finally:
        assign(previous)
