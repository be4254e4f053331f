"""Offers the work of one VAE instance to the operators `vae_decode` and `vae_encode`."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from omni_core.api import VaeDecode, VaeEncode
from omni_core.internals.vae import MethodNames, forget_frames
from omni_core.kernels.selection import Choice, Route, Selector
from omni_core.kernels.vae import VaeCall, is_in_vae_call, vae_problem
from omni_core.vae.adapters import adapter_of
from omni_core.vae.chain import Function
from omni_core.vae.interception import NetworkInterceptor, NotInterceptableError, conditioning_of

PUBLIC_METHODS = MethodNames("encode", "decode")

_ATTRIBUTE = "_omni_vae_router"
_NOT_INTERCEPTABLE = (
    "this VAE runs its network in pieces that are not whole tiles, as its own tiles of a video do"
)


class RouteCounter(Protocol):
    """A RouteCounter gives the router its kernels, and records where each call went."""

    def selector(self, x: Tensor) -> Selector:
        """Returns the selector whose kernels serve this tensor."""

    def count(self, route: Route, calls: int = 1) -> None:
        """Records calls, for `explain`."""


class VaeRouter:
    """Stands in for a VAE's methods, and sends each batch or tile to the chosen kernel.

    On a platform with no VAE kernel, the library's method runs with its arguments untouched.
    """

    def __init__(self, vae: Any, counter: RouteCounter) -> None:
        self._vae = vae
        self._counter = counter
        # The inner methods come after offload and slicing. Some VAEs have only the public ones.
        inner_names = adapter_of(vae).kernel_methods
        self._names = MethodNames(
            inner_names.encode if hasattr(vae, inner_names.encode) else PUBLIC_METHODS.encode,
            inner_names.decode if hasattr(vae, inner_names.decode) else PUBLIC_METHODS.decode,
        )

    def install(self) -> None:
        """Replaces the instance's methods, apart from any that its user has replaced."""
        vars(self._vae)[_ATTRIBUTE] = self
        for decodes, entry in ((False, self.encode), (True, self.decode)):
            name = self._names.of(decodes)
            if name in vars(self._vae):
                reason = f"something else had already replaced the VAE's `{name}`"
                self._counter.count(Route(_operator(decodes), None, (("", reason),)), calls=0)
            elif hasattr(self._vae, name):
                vars(self._vae)[name] = entry

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the VAE's method that encodes."""
        if torch.compiler.is_compiling():
            return getattr(type(self._vae), self._names.encode)(self._vae, *args, **kwargs)
        return self._route(False, args, kwargs)

    def decode(self, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the VAE's method that decodes."""
        if torch.compiler.is_compiling():
            return getattr(type(self._vae), self._names.decode)(self._vae, *args, **kwargs)
        return self._route(True, args, kwargs)

    def has_kernels(self, decodes: bool, x: Tensor) -> bool:
        """Returns whether the platform has any kernel but the reference for this direction."""
        return len(self._counter.selector(x).ranking(_operator(decodes))) > 1

    def choose(
        self, decodes: bool, x: Tensor, conditioning: Mapping[str, Any] | None = None
    ) -> Choice:
        """Returns the kernel that would take this input, and runs nothing."""
        call = self._call(decodes, x, _never_called, conditioning)
        return self._counter.selector(x).choose(vae_problem(call), None)

    def run(
        self,
        decodes: bool,
        x: Tensor,
        stock: Function,
        conditioning: Mapping[str, Any] | None = None,
    ) -> Tensor:
        """Runs one batch or tile on the best kernel that takes it, and counts the call."""
        call = self._call(decodes, x, stock, conditioning)
        output, choice = self._counter.selector(x).run_vae(call)
        self._counter.count(choice.route)
        if decodes and not choice.is_reference and not output.requires_grad:
            # Pipelines would clamp an infinity to black or white, while a NaN is noticed.
            output.nan_to_num_(nan=math.nan, posinf=math.nan, neginf=math.nan)
        return output

    def pass_over(self, decodes: bool, x: Tensor, reason: str) -> None:
        """Counts a call that ran the library's layers, with the reason why no kernel could."""
        if self.has_kernels(decodes, x):
            self._counter.count(passed_over(self.choose(decodes, x), reason))
        else:
            self._counter.count(Route(_operator(decodes), "reference", ()))

    def _route(self, decodes: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = self._names.of(decodes)
        library_method = partial(getattr(type(self._vae), name), self._vae)
        x = first_tensor(args, kwargs)
        if x is None or x.ndim < 3 or not x.numel() or is_in_vae_call():
            return library_method(*args, **kwargs)
        if not self.has_kernels(decodes, x):
            self._counter.count(Route(_operator(decodes), "reference", ()))
            return library_method(*args, **kwargs)

        # A kernel cannot replace a public method, whose result has a class that only the library
        # knows, nor the library's loop over tiles. There it replaces each call of the network.
        is_public = name in PUBLIC_METHODS
        if is_public or getattr(self._vae, "use_tiling", False):
            interceptor = NetworkInterceptor(self._vae, decodes, partial(self.run, decodes))
            try:
                return interceptor.run(partial(library_method, *args, **kwargs))
            except NotInterceptableError:
                if is_public or interceptor.may_have_tiled:
                    self.pass_over(decodes, x, _NOT_INTERCEPTABLE)
                    return library_method(*args, **kwargs)
        return self._run_whole(decodes, library_method, x, args, kwargs)

    def _run_whole(
        self,
        decodes: bool,
        library_method: Callable[..., Any],
        x: Tensor,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Offers a whole batch to the kernels, and returns it as the library's method would."""
        from diffusers.models.autoencoders.vae import DecoderOutput

        arguments = inspect.signature(library_method).bind(*args, **kwargs)
        conditioning = conditioning_of(arguments)
        arguments.apply_defaults()
        _, *other_arguments = arguments.args

        def stock(tensor: Tensor) -> Any:
            try:
                output = library_method(tensor, *other_arguments, **arguments.kwargs)
            finally:
                forget_frames(self._vae)  # A first-use check runs the same input twice.
            return output if isinstance(output, Tensor) else output[0]

        output = self.run(decodes, x, stock, conditioning)
        if not decodes or "return_dict" not in arguments.arguments:
            return output
        return DecoderOutput(sample=output) if arguments.arguments["return_dict"] else (output,)

    def _call(
        self, decodes: bool, x: Tensor, stock: Function, conditioning: Mapping[str, Any] | None
    ) -> VaeCall:
        if decodes:
            return VaeDecode(vae=self._vae, latents=x, stock=stock, conditioning=conditioning or {})
        return VaeEncode(vae=self._vae, pixels=x, stock=stock, conditioning=conditioning or {})


def router_of(vae: object) -> VaeRouter | None:
    """Returns the VAE's router, or None if it has not been optimized."""
    return vars(vae).get(_ATTRIBUTE)


def is_router_method(method: object) -> bool:
    """Returns whether an instance's method is the router's, and so not a change by its user."""
    return isinstance(getattr(method, "__self__", None), VaeRouter)


def run_operator(vae: object, decodes: bool, x: Tensor, stock: Function) -> Tensor:
    """Runs one tile on the VAE's kernel, for code that cuts tiles itself."""
    router = router_of(vae)
    return stock(x) if router is None else router.run(decodes, x, stock)


def passed_over(choice: Choice, reason: str) -> Route:
    """Returns the route of a call that the chosen kernel is not given, for this reason."""
    if choice.is_reference:
        return choice.route
    refusals = (*choice.route.refusals, (choice.kernel.name, reason))
    return Route(choice.route.operator, "reference", refusals)


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """Returns the input among the arguments of a VAE's method, however it was passed."""
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _operator(decodes: bool) -> str:
    return "vae_decode" if decodes else "vae_encode"


def _never_called(x: Tensor) -> Tensor:
    raise AssertionError("Choosing a kernel runs nothing.")
