"""Opens the ControlNets that `components` names, and finds the pipeline class that runs them."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, get_args, get_origin

import torch
from torch import nn

from omni_core.api import InputError
from omni_core.checkpoints.file_names import names_file
from omni_core.checkpoints.file_parts import FilePart, PartKind, Tensors
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.model_in_file import ModelInFile
from omni_core.checkpoints.part_fit import check_controlnet, full_config
from omni_core.checkpoints.part_sources import (
    class_name_in,
    misfit_message,
    open_folder,
    open_parts,
)
from omni_core.checkpoints.repository import read_json
from omni_core.checkpoints.single_file import DENOISER_NAMES
from omni_core.checkpoints.skeleton import StoredModel
from omni_core.config.settings import Settings
from omni_core.internals.single_file import infer_type, runs_one_net

CONTROLNET = "controlnet"
_UNION = "ControlNetUnionModel"
_PIPELINE_NAME = re.compile(
    r"(?P<family>.*?)(ControlNet(Union)?)?(?P<task>(PAG)?(Img2Img|Inpaint(ing)?)?)Pipeline"
)
_MASK_CHANNEL_KEYS = ("extra_conditioning_channels", "extra_condition_channels")


@dataclass(frozen=True, kw_only=True)
class SeveralControlNets(StoredModel):
    """SeveralControlNets are one component of a pipeline. `model_class` is their container."""

    nets: Sequence[StoredModel]

    @cached_property
    def dtype(self) -> torch.dtype | None:
        """The dtype in which the first of them that is not quantized is stored."""
        return next((net.dtype for net in self.nets if net.dtype), None)

    def size(self, dtype: torch.dtype) -> int:
        return sum(net.size(dtype) for net in self.nets)

    def skeleton(self, dtype: torch.dtype) -> nn.Module | None:
        skeletons = [net.skeleton(dtype) for net in self.nets]
        return None if None in skeletons else self.model_class(skeletons).eval()


def open_controlnets(
    sources: Sequence[str],
    pipeline_class: Any,
    models: Mapping[str, StoredModel],
    pipeline_name: str,
    settings: Settings,
    download: bool,
) -> tuple[Any, StoredModel]:
    """Returns the pipeline class that runs these ControlNets with `models`, and its component."""
    classes = {
        net_class.__name__: net_class
        for form in _controlled_forms(pipeline_class)
        for net_class in _accepted_classes(form)
        if not _is_container(net_class)
    }
    denoiser = next((models[name] for name in DENOISER_NAMES if name in models), None)
    if not classes or denoiser is None:
        title = getattr(pipeline_class, "__name__", pipeline_name)
        raise InputError(f"diffusers has no form of {title} that takes a ControlNet. Leave it out.")

    nets = []
    for source in sources:
        problem = misfit_message(source, CONTROLNET, pipeline_name)
        if names_file(source):
            net = _in_file(open_parts(source, settings, download), classes, denoiser, problem)
        else:
            class_for = partial(_class_for, classes=classes, problem=problem)
            net = open_folder(CONTROLNET, source, class_for, settings, download)
        check_controlnet(net, denoiser, problem)
        nets.append(net)
    if len({(net.model_class, _reads_mask(net)) for net in nets}) > 1:
        raise InputError(
            "A union or inpainting ControlNet cannot run together with one of another kind. Give "
            "ControlNets of one kind."
        )
    form = _form_for(nets[0], pipeline_class)
    return form, nets[0] if len(nets) == 1 else _together(nets, form)


def control_form(pipeline_class: Any, task: str, is_union: bool) -> Any:
    """Returns a pipeline's ControlNet class for "", "Img2Img" or "Inpaint", or None."""
    import diffusers

    name = _PIPELINE_NAME.fullmatch(pipeline_class.__name__)
    if name is None:
        return None
    guidance = "PAG" if name["task"].startswith("PAG") else ""
    stem = f"{name['family']}ControlNet{'Union' if is_union else ''}{guidance}{task}"
    return getattr(diffusers, f"{stem}Pipeline", None) or getattr(
        diffusers, f"{stem}ingPipeline", None
    )


def reads_mask(config: Mapping[str, Any]) -> bool:
    """Returns whether a ControlNet was made for inpainting, and takes a mask with its picture."""
    return any(config.get(key) for key in _MASK_CHANNEL_KEYS)


def _reads_mask(net: StoredModel) -> bool:
    return reads_mask(full_config(net))


def _controlled_forms(pipeline_class: Any) -> Iterator[Any]:
    """Yields the classes that do this pipeline's task with a ControlNet."""
    if pipeline_class is None:
        return
    if CONTROLNET in inspect.signature(pipeline_class).parameters:
        yield pipeline_class
    task = next((each for each in ("Img2Img", "Inpaint") if each in pipeline_class.__name__), "")
    for is_union in (False, True):
        if form := control_form(pipeline_class, task, is_union):
            yield form


def _form_for(net: StoredModel, pipeline_class: Any) -> Any:
    if _reads_mask(net) and (form := control_form(pipeline_class, "Inpaint", is_union=False)):
        return form
    forms = _controlled_forms(pipeline_class)
    form = next(form for form in forms if net.model_class in _accepted_classes(form))
    if "control_mask" in inspect.signature(form.__call__).parameters and not _reads_mask(net):
        raise InputError(
            f"{form.__name__} needs a ControlNet that was made for inpainting. Give one, or use "
            "the model's plain pipeline."
        )
    return form


def _accepted_classes(form: Any) -> list[Any]:
    annotation = inspect.signature(form).parameters[CONTROLNET].annotation
    members = get_args(annotation) or [annotation]
    return [member for member in members if isinstance(member, type) and not get_origin(member)]


def _is_container(net_class: Any) -> bool:
    return "controlnets" in inspect.signature(net_class).parameters


def _together(nets: list[StoredModel], form: Any) -> SeveralControlNets:
    container = next(filter(_is_container, _accepted_classes(form)), None)
    if container is None or runs_one_net(container):
        raise InputError(f"{form.__name__} runs only one ControlNet. Give one.")
    files = [file for net in nets for file in net.files]
    return SeveralControlNets(container, nets[0].folder, files, nets=nets)


def _class_for(config: Mapping[str, Any], classes: Mapping[str, Any], problem: str) -> Any:
    # The published union models name the plain class, which would drop their modes.
    named = _UNION if "num_control_type" in config else class_name_in(config)
    if named not in classes:
        cause = f"its class is {named}, and must be {' or '.join(classes)}"
        raise InputError(problem.replace("{}", cause))
    return classes[named]


def _in_file(
    parts: list[FilePart], classes: Mapping[str, Any], denoiser: StoredModel, problem: str
) -> StoredModel:
    part = next((part for part in parts if part.kind is PartKind.CONTROLNET), None)
    if part is None:
        raise parts[0].misplaced(PartKind.CONTROLNET)
    if "difference" in part.file.tensors:
        raise InputError(
            f"{part.file.name} holds only a ControlNet's differences from a UNet. Give the whole "
            "ControlNet, whose name usually lacks `diff`."
        )
    if config_file := part.file.beside.get("config"):
        config = read_json(config_file)
        model_class = _class_for(config, classes, problem)
    else:
        is_union = "task_embedding" in part.tensors and _UNION in classes
        model_class = classes[_UNION] if is_union else next(iter(classes.values()))
        config = _config_for(model_class, part.tensors, full_config(denoiser))
    described = StoredModel(model_class, part.file.path.parent, [], config=config)
    return ModelInFile.in_place_of(CONTROLNET, described, part, problem)


def _config_for(model_class: Any, tensors: Tensors, denoiser: Mapping[str, Any]) -> dict[str, Any]:
    """Describes a ControlNet's file, which is a copy of the start of the denoiser."""
    parameters = inspect.signature(model_class).parameters
    if "control_layers_places" in parameters:  # Its tensors do not say where its layers go.
        inferred = infer_type({name: stored.values() for name, stored in tensors.items()})
        if inferred and CONTROLNET in inferred.name:
            return open_model(inferred.repository, None, lambda on: on.read_json("config.json"))
    if "block_out_channels" in denoiser:
        own = _unet_keys(tensors, denoiser)
    else:
        own = _transformer_keys(tensors, denoiser)
    return {key: value for key, value in {**denoiser, **own}.items() if key in parameters}


def _unet_keys(tensors: Tensors, unet: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {"in_channels": unet["out_channels"]}
    if first := tensors.get("input_hint_block.0.weight"):  # The original layout has one design.
        keys["conditioning_channels"] = first.shape[1]
    if not (first := tensors.get("controlnet_cond_embedding.conv_in.weight")):
        return keys
    blocks = "controlnet_cond_embedding.blocks"
    halvings = (f"{blocks}.{index}.weight" for index in range(1, _length(tensors, blocks), 2))
    widths = [tensors[name].shape[0] for name in halvings if name in tensors]
    keys["conditioning_channels"] = first.shape[1]
    keys["conditioning_embedding_out_channels"] = [first.shape[0], *widths]
    # SDXL's smaller ControlNets have less attention than the UNet, or none.
    attentions = [f"down_blocks.{i}.attentions" for i in range(len(unet["block_out_channels"]))]
    keys["down_block_types"] = [
        "CrossAttnDownBlock2D" if _length(tensors, name) else "DownBlock2D" for name in attentions
    ]
    depths = [_length(tensors, f"{name}.0.transformer_blocks") for name in attentions]
    depths[-1] = _length(tensors, "mid_block.attentions.0.transformer_blocks")
    keys["transformer_layers_per_block"] = depths
    if not _length(tensors, "mid_block.attentions"):
        keys["mid_block_type"] = "UNetMidBlock2D"
    if tasks := tensors.get("task_embedding"):
        keys["num_control_type"] = tasks.shape[0]
        keys["num_trans_channel"] = keys["num_proj_channel"] = tasks.shape[-1]
        keys["num_trans_layer"] = _length(tensors, "transformer_layes")  # So it is spelled.
    return keys


def _transformer_keys(tensors: Tensors, transformer: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "num_layers": _length(tensors, "transformer_blocks"),
        "num_single_layers": _length(tensors, "single_transformer_blocks"),
        # HunyuanDiT's counts the layers of a denoiser, of which it has the first half but one.
        "transformer_num_layers": 2 * (_length(tensors, "blocks") + 1),
        "guidance_embeds": any(".guidance_embedder." in name for name in tensors),
    }
    if modes := tensors.get("controlnet_mode_embedder.weight"):
        keys["num_mode"] = modes.shape[0]
    if hint := tensors.get("input_hint_block.conv_out.weight"):
        keys["conditioning_embedding_channels"] = hint.shape[0]
    for name in ("controlnet_x_embedder.weight", "pos_embed_input.proj.weight"):
        if name in tensors:
            extra = tensors[name].shape[1] - transformer["in_channels"]
            keys |= dict.fromkeys(_MASK_CHANNEL_KEYS, max(extra, 0))
    return keys


def _length(tensors: Tensors, list_name: str) -> int:
    """Returns how many members a file has of one list of layers."""
    pattern = re.compile(rf"{re.escape(list_name)}\.(\d+)\.")
    return len({match[1] for name in tensors if (match := pattern.match(name))})
