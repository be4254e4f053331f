"""Reads the private names of diffusers and transformers that say how a checkpoint loads."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch

PIPELINE_CLASS_KEY = "_class_name"
"""The key under which model_index.json names its pipeline's class."""


def transformers_model_from_config(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Makes a transformers model of exactly this class, with untrained weights."""
    return model_class._from_config(config, dtype=dtype)


def transformers_float32_rule(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Returns a test for the names of the tensors that transformers keeps in float32."""
    patterns = [key.replace("*", ".*") for key in model._get_dtype_plan(dtype)]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def diffusers_float32_rule(model: Any) -> Callable[[str], bool]:
    """Returns a test for the names of the tensors that diffusers keeps in float32."""
    declared = model._keep_in_fp32_modules or []
    module_names = {declared} if isinstance(declared, str) else set(declared)
    return lambda name: not module_names.isdisjoint(name.split("."))


def float32_module_names(model: Any) -> list[str]:
    """Returns the names of the modules that a model of either library says need float32."""
    names: list[str] = []
    for attribute in ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
        declared = getattr(model, attribute, None) or []
        names += [declared] if isinstance(declared, str) else declared
    return names


def ignored_tensor_patterns(model: Any) -> Collection[str]:
    """Returns patterns for the tensors that a model expects in checkpoints, and does not use."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def transformers_renamer(model: Any) -> Callable[[str], str]:
    """Returns what gives a checkpoint's tensor the name that it has in a transformers model."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    own = model.state_dict()

    def rename(name: str) -> str:
        renamed = rename_source_key(name, renamings, [], model.base_model_prefix, own)[0]
        return name if name in own and renamed not in own else renamed

    return rename


def single_file_converter(model: Any) -> Callable[[dict[str, Any]], dict[str, Any]] | None:
    """Returns diffusers' converter from the makers' names for a model's tensors, if it has one."""
    from diffusers.loaders import single_file_model

    find_class: Any = single_file_model._get_single_file_loadable_mapping_class
    functions: Any = single_file_model.SINGLE_FILE_LOADABLE_CLASSES.get(find_class(type(model)))
    if functions is None:
        return None
    convert = functions["checkpoint_mapping_fn"]
    return lambda tensors: convert(checkpoint=tensors, config=dict(model.config))


def loads_connected_pipelines(pipeline_class: Any) -> bool:
    """Returns whether it is a combined pipeline, which loads its other half from another model."""
    return bool(getattr(pipeline_class, "_load_connected_pipes", False))


def load_submodel(model_class: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    """Calls transformers' `from_pretrained`, building and loading only the child called `name`.

    The child's own class cannot do that, since only the whole model knows how the checkpoint's
    names become its weights. Any `from_pretrained` of the whole model's own is bypassed.
    """

    class Submodel(model_class):  # type: ignore[misc]
        __module__ = model_class.__module__  # transformers converts no names for others' classes.

        def post_init(self) -> None:
            for other in self._modules.keys() - {name}:
                delattr(self, other)
            super().post_init()
            self._keys_to_ignore_on_load_unexpected = {rf"^(?!{name}\.)"}

    return super(model_class, Submodel).from_pretrained(*args, **kwargs)
