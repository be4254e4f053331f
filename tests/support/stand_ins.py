"""What the vendors' stand-ins share. They run on the simulated device, and are not hardware.

That device takes over its process, so tests outside the lanes use them inside `on_host_tensors`.
"""

import os
import sys
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise
from types import FunctionType, SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from omni_core.api import Platform
from omni_core.testing.simulated import as_kernel, on_simulated_device
from omni_core.testing.simulated.backend import install_device
from omni_core.testing.simulated.memory import is_on_device

HALF = (torch.float16, torch.bfloat16)
_is_on_host = ContextVar("is_on_host", default=False)


@contextmanager
def on_host_tensors():
    """A stand-in that starts inside this leaves the simulated device alone."""
    token = _is_on_host.set(True)
    try:
        yield
    finally:
        _is_on_host.reset(token)


def kernel(function, **options):
    """A function of host tensors, as a vendor's kernel. The options are those of `as_kernel`."""
    return function if _is_on_host.get() else as_kernel(function, **options)


def implement(library, name, function, **options):
    """Makes a function of host tensors the device's kernel for one of torch's operators."""
    if not _is_on_host.get():
        install_device()  # Its own kernels must not replace this one later.
    library.impl(name, kernel(function, **options), "CPU" if _is_on_host.get() else "PrivateUse1")


def _with_kernels(attributes):
    def converted(value):
        if isinstance(value, SimpleNamespace):
            return SimpleNamespace(**_with_kernels(vars(value)))
        is_plain_function = isinstance(value, FunctionType) and not hasattr(value, "__wrapped__")
        return kernel(value) if is_plain_function else value

    return {name: converted(value) for name, value in attributes.items()}


def require(condition, complaint):
    if not condition:
        raise RuntimeError(complaint)


def attention(q, k, v, scale, causal=False, top_left=False, blocked=None):
    """[batch, sequence, heads, dim]. A row that sees no key gives NaN, the worst a vendor does."""
    require(q.dtype == k.dtype == v.dtype, "q, k and v must have one dtype")
    require(q.shape[2] % k.shape[2] == 0, "key heads must divide query heads")
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k)
    scores *= q.shape[3] ** -0.5 if scale is None else scale
    queries, keys = scores.shape[2:]
    if causal:
        blocked = torch.ones(queries, keys).triu(1 if top_left else 1 + keys - queries).bool()
    if blocked is not None:
        scores.masked_fill_(blocked, -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v).to(q.dtype)


def by_sequence(function, q, k, v, query_offsets, key_offsets):
    """Offsets are lists with a leading zero."""
    require(q.ndim == k.ndim == v.ndim == 3, "packed tensors must be [tokens, heads, dim]")
    require(query_offsets[0] == key_offsets[0] == 0, "offsets must start at zero")
    require((query_offsets[-1], key_offsets[-1]) == (len(q), len(k)), "offsets must cover all")
    bounds = zip(pairwise(query_offsets), pairwise(key_offsets), strict=True)
    return torch.cat(
        [function(q[None, a:b], k[None, c:d], v[None, c:d])[0] for (a, b), (c, d) in bounds]
    )


def flash(q, k, v, scale, causal, dtypes=HALF, max_head_dim=256, top_left=False):
    """With the limits that every flash kernel has."""
    require(q.dtype in dtypes, f"{q.dtype} is not supported")
    require(q.shape[-1] % 8 == 0 and q.shape[-1] <= max_head_dim, "unsupported head size")
    require(q.shape[-1] == v.shape[-1], "values must have the keys' head size")
    for x in (q, k, v):
        require(x.stride(-1) == 1, "the last dimension must be contiguous")
        aligned = x.data_ptr() % 16 == 0 and not any(stride % 8 for stride in x.stride()[:-1])
        require(aligned, "misaligned address")
    return attention(q, k, v, scale, causal, top_left)


def flash_varlen(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, **limits):
    for offsets, longest in ((cu_q, max_q), (cu_k, max_k)):
        require(offsets.dtype == torch.int32, "cu_seqlens must be int32")
        require(type(longest) is int and longest >= offsets.diff().max(), "max_seqlen is short")

    def one(q, k, v):
        return flash(q, k, v, scale, causal, **limits)

    return by_sequence(one, q, k, v, cu_q.tolist(), cu_k.tolist())


def paged(q, key_cache, value_cache, table, offsets, lengths, scale, window=None, whole=False):
    """Causal attention over [blocks, tokens, heads, dim]. `offsets` and `lengths` are lists.

    With `whole`, it gives the rest of a last block a weight of zero, so a NaN there spreads.
    """
    block_tokens = key_cache.shape[1]
    require(table.dtype == torch.int32 and table.is_contiguous(), "the table must be int32")
    require(len(table) == len(lengths) == len(offsets) - 1, "the table needs a row a sequence")
    require(table.shape[1] * block_tokens >= max(lengths), "the table is too narrow")
    require((offsets[0], offsets[-1]) == (0, len(q)), "offsets must cover all")
    outputs = []
    for row, (start, stop), length in zip(table, pairwise(offsets), lengths, strict=True):
        blocks = row[: -(-length // block_tokens)]
        k, v = (
            x[blocks].flatten(0, 1)[: None if whole else length] for x in (key_cache, value_cache)
        )
        distance = torch.arange(length - (stop - start), length)[:, None] - torch.arange(len(k))
        blocked = (distance < 0) | (distance >= (window or length))
        outputs.append(attention(q[None, start:stop], k[None], v[None], scale, blocked=blocked)[0])
    return torch.cat(outputs)


def modelled(function, arguments, *names):
    """Refuses any other optional argument that is not at its default."""
    parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
    for name, default in zip(parameters[::-1], function.__defaults__[::-1], strict=False):
        require(name in names or arguments[name] == default, f"the stand-in does not model {name}")


@contextmanager
def installed(**modules):
    """Each keyword is a module's name, and its value a dict of the module's attributes.

    Each function among them becomes a `kernel`, unless it is one already.
    """
    made = {name: module_from_spec(ModuleSpec(name, None)) for name in modules}
    for name, module in made.items():
        vars(module).update(_with_kernels(modules[name]))
    earlier = {name: sys.modules[name] for name in made if name in sys.modules}
    sys.modules.update(made)
    try:
        yield
    finally:  # Not patch.dict, which would also drop whatever was imported meanwhile.
        for name in made:
            del sys.modules[name]
        sys.modules.update(earlier)


def strict_sdpa(module, corrupts=lambda query: False):
    """Gives a kernel's module an SDPA that refuses a causal mask, and gives NaN for blind rows."""

    def sdpa(query, key, value, attn_mask=None, **options):
        with sdpa_kernel(SDPBackend.MATH):
            output = functional.scaled_dot_product_attention(
                query, key, value, attn_mask, **options
            )
        if attn_mask is not None:
            seen = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -torch.inf
            output = output.masked_fill(~seen.any(-1, keepdim=True), torch.nan)
        return output.roll(1, -1) if corrupts(query) else output

    return mock.patch.object(
        module, "functional", SimpleNamespace(scaled_dot_product_attention=kernel(sdpa))
    )


@cache
def interpret_triton():
    """Must come before anything imports Triton. It gives the interpreter a GPU's roundings."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    stock_cast, stock_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    stock_narrow = InterpreterBuilder.create_fp_to_fp

    def cast(self, x, dtype):  # The stock one truncates, and is slow.
        if x.dtype.scalar == tl.bfloat16 and dtype.scalar == tl.float32:
            return TensorHandle((x.data.astype("uint32") << 16).view("float32"), tl.float32)
        if x.dtype.scalar == tl.float32 and dtype.scalar == tl.bfloat16:
            bits = x.data.view("uint32")
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            return TensorHandle(rounded.astype("uint16"), tl.bfloat16)
        if x.dtype.scalar == tl.float8e4nv and dtype.scalar == tl.float32:
            codes = torch.tensor(x.data).view(torch.float8_e4m3fn)
            return TensorHandle(codes.float().numpy(), tl.float32)
        return stock_cast(self, x, dtype)

    def narrow(self, x, dtype, rounding):  # The stock one loses the carry when it rounds up.
        if dtype.scalar != tl.float8e4nv:
            return stock_narrow(self, x, dtype, rounding)
        codes = torch.tensor(x.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return TensorHandle(codes.view(torch.uint8).numpy(), tl.float8e4nv)

    def dot(self, a, b, *others):  # The stock one multiplies the bits as integers.
        if a.dtype.scalar.is_int():
            return stock_dot(self, a, b, *others)
        return stock_dot(self, cast(self, a, tl.float32), cast(self, b, tl.float32), *others)

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    InterpreterBuilder.create_fp_to_fp = narrow
    _speed_up_the_interpreter()
    _interpret_on_the_simulated_device()


def _interpret_on_the_simulated_device():
    """Makes a Triton kernel one launch there. Otherwise it would copy its arguments to the host."""
    from triton.runtime.interpreter import InterpretedFunction

    if not hasattr(InterpretedFunction, "run"):
        return  # This Triton comes with a torch that is too old for the simulated device.
    stock_run = InterpretedFunction.run

    def run(self, *args, **kwargs):
        if not any(map(is_on_device, (*args, *kwargs.values()))):
            return stock_run(self, *args, **kwargs)
        launch = as_kernel(partial(stock_run, self), self.__name__, sample=lambda *_, **__: None)
        return launch(*args, **kwargs)

    InterpretedFunction.run = run


def _speed_up_the_interpreter():
    """Spares it two chores that take most of its time, and that change no result."""
    from triton.runtime import interpreter

    stock_call, prepared = interpreter.InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):  # The stock one patches the whole language again each time.
        if self in prepared:
            return self.rewrite()(*args, **kwargs)
        prepared.add(self)
        return stock_call(self, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call
    # It computes each integer operation again in 64 bits, for an assertion that is switched off.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def platform(platform_class, architecture):
    """The vendor's platform and kernels, without its device."""
    make = on_the_host if _is_on_host.get() else on_simulated_device
    return make(platform_class, architecture)


def on_the_host(platform_class, architecture):
    """The vendor's platform and kernels, with host tensors."""

    class StandIn(platform_class):
        device_type = "cpu"
        event = Platform.event

        def architecture(self):
            return architecture

        def capture(self, work):
            output = work()

            def replay():
                for kept, new in zip(tree_leaves(output), tree_leaves(work()), strict=True):
                    kept.copy_(new)

            return replay, output

    return StandIn()
