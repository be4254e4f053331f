"""Tells from a pipeline's source what state its calls share with other calls."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import lru_cache

from omni_core.internals.pipeline_traits import declared_traits
from omni_core.internals.syntax import parse_method

_DENOISER = re.compile(r"self\.(?:unet|transformer|controlnet)\w*\.(\w+)")
_READ_ONLY = {
    *("config", "dtype", "device", "in_channels", "inner_dim", "num_heads", "head_dim", "max_seq"),
    *("add_embedding", "encoder_hid_proj", "input_hint_block", "nets", "rope", "audio_rope"),
    *("__class__", "_orig_mod"),
    "cache_context",  # It does nothing without a step cache, and no step ends inside it.
}
"""The attributes of a denoiser that a pipeline is known to use without changing it."""
_MOVED_IF_OFFLOADED = "final_offload_hook"
_UNSEEDED_DRAW = re.compile(
    r"latent_dist\.sample\(\)|retrieve_latents\(self\.vae\.encode\(\w+\)\)"
    r"|torch\.randint\(|do_sample=True|_renderer\."
)
"""A VAE's sample, a random class, a language model's tokens, or the rays of Shap-E's renderer."""


@lru_cache(256)
def leaves_denoisers_alone(pipeline_class: type) -> bool:
    """Returns whether two calls of it can take turns on the same models, on copies of it.

    Some cannot: perturbed-attention guidance, for one, swaps the denoiser's attention processors
    for as long as a call lasts. Any use of a denoiser that is not known to be harmless gives False.
    """
    methods = _methods_of(pipeline_class)
    return methods is not None and not any(map(_may_change_denoiser, methods))


def _methods_reached(pipeline_class: type, name: str, seen: set[str]) -> Iterator[ast.AST]:
    """Yields a method's syntax tree, and those of the methods that it uses through `self`."""
    method = inspect.getattr_static(pipeline_class, name, None)
    if name in seen or not inspect.isfunction(method):
        return
    seen.add(name)
    tree = parse_method(inspect.getsource(method))
    yield tree
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield from _methods_reached(pipeline_class, node.attr, seen)


def _may_change_denoiser(node: ast.AST) -> bool:
    # omni's pipelines never have this hook, under which a pipeline moves its denoiser away.
    if isinstance(node, ast.If) and _MOVED_IF_OFFLOADED in ast.unparse(node.test):
        return False
    if isinstance(node, ast.Attribute) and (use := _DENOISER.match(ast.unparse(node))):
        return use[1] not in _READ_ONLY or not isinstance(node.ctx, ast.Load)
    return any(map(_may_change_denoiser, ast.iter_child_nodes(node)))


@lru_cache(256)
def samples_without_generator(pipeline_class: type) -> bool:
    """Returns whether some of its randomness may come from torch's own generator.

    This is assumed of deprecated pipelines, several of which also mishandle a list of generators.
    """
    declared = declared_traits(pipeline_class).samples_without_generator
    if declared is not None:
        return declared
    if ".deprecated." in pipeline_class.__module__:
        return True
    return any(
        _UNSEEDED_DRAW.search(ast.unparse(method)) for method in _methods_of(pipeline_class) or ()
    )


def _methods_of(pipeline_class: type) -> list[ast.AST] | None:
    """Returns the syntax trees of all that a call runs, or None if they cannot be read."""
    try:
        return list(_methods_reached(pipeline_class, "__call__", set())) or None
    except (OSError, TypeError, SyntaxError):
        return None
