"""FastH3: the adapter that makes MiniMax-H3 a four-step model. It is fused for good, at load."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from omni_core.config.lora import Lora, locate
from omni_core.config.offload import Offload
from omni_core.plugin.errors import InputError
from omni_core.weights.lora.edit import Edit, Term

POSITIONS = (0.999, 0.749, 0.5, 0.25, 0.0)
STEPS = len(POSITIONS) - 1
SHIFTS = {"flow_shift": 12.0, "audio_flow_shift": 3.0}
STRATEGIES = ("none", "module")
GATE = ".attn.to_gate_compress"
NO_SPARSE_KERNEL = (
    "is VSA FastH3, which needs a kernel for video sparse attention. No backend has one, and dense "
    "attention gives wrong videos. Use the dense adapter."
)
NOT_A_LORA = (
    "It is a FastH3 adapter, which has a schedule of its own and is fused as MiniMax-H3 loads. "
    "Give it to `omni` or `Omni` with that model, as --lora-path (lora=)."
)

_COUNTED_AS = {
    "lora_A.weight": "low_rank_tensors",
    "lora_B.weight": "low_rank_tensors",
    "diff": "diff_tensors",
    "diff_b": "diff_tensors",
    "set_weight": "set_weight_tensors",
}
_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _COUNTED_AS))})")
_BLOCK = re.compile(r"(transformer_blocks|token_refiner\.refiner_blocks)\.\d+")
_FUSED = "_omni_fasth3"


def is_fasth3(metadata: Mapping[str, str]) -> bool:
    student = metadata.get("finetuned_model", "").lower()
    return (
        metadata.get("format") == "fastvideo-lora-v2"
        and student.startswith("fastvideo/")
        and "fasth3" in student
        and metadata.get("base_model", "minimaxai/minimax-h3").lower() == "minimaxai/minimax-h3"
    )


def sigmas(shift: float) -> list[float]:
    return [shift * u / (1 + (shift - 1) * u) for u in POSITIONS]


def find(loras: Sequence[Lora]) -> "FastH3 | None":
    """None if they are all ordinary."""
    found = [file for file in map(locate, loras) if is_fasth3(_metadata(file))]
    if not found:
        return None
    if len(loras) > 1:
        raise InputError("FastH3 is fused once, and alone. Give no other adapter beside it.")
    if loras[0].scale != 1 or loras[0].component not in (None, "transformer"):
        raise InputError("FastH3 is fused into `transformer` at scale 1. Give only its path.")
    return FastH3(found[0])


def _metadata(file: Path) -> Mapping[str, str]:
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except (SafetensorError, OSError):  # The reader of ordinary LoRAs says what is wrong.
        return {}


class FastH3:
    """Opening one reads its header, and checks what needs no model."""

    def __init__(self, file: Path) -> None:
        self.file, self.is_sparse = file, False
        self._parts: dict[str, dict[str, str]] = {}
        """Parameter -> ending -> key."""
        with safe_open(file, "pt") as opened:
            keys, metadata = opened.keys(), opened.metadata()
            self._shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
        counts: Counter[str] = Counter()
        for key in keys:
            if not (match := _KEY.fullmatch(key)):
                raise self._damaged(f"has the unknown tensor {key}")
            layer, ending = match.groups()
            counts[_COUNTED_AS[ending]] += 1
            if ending != "set_weight":
                name = f"{layer}.{'bias' if ending == 'diff_b' else 'weight'}"
                self._parts.setdefault(name, {})[ending] = key
            elif layer.endswith(GATE):
                self.is_sparse = True
            else:
                raise self._damaged(f"has the unknown tensor {key}")
        for parts in self._parts.values():
            if ("lora_A.weight" in parts) != ("lora_B.weight" in parts):
                raise self._damaged(f"has the unpaired tensor {max(parts.values())}")
        for name in dict.fromkeys(_COUNTED_AS.values()):
            if (stated := metadata.get(name, "nothing")) != str(counts[name]):
                raise self._damaged(f"states {stated:.20} for `{name}`, and has {counts[name]}")

    def check_use(self, offload: Offload, takes_references: bool) -> None:
        """Its table of refusals. A plan keeps "auto" within `STRATEGIES`."""
        title = "VSA FastH3" if self.is_sparse else "Dense FastH3"
        if takes_references:
            raise InputError(f"{title} is refused with Ref2VA. Use --task-type fl2va.")
        allowed = ("none",) if self.is_sparse else STRATEGIES
        if offload.strategy not in ("auto", *allowed):
            remedy = "Use the dense adapter, and choose" if self.is_sparse else "Choose"
            raise InputError(
                f"{title} is refused with {offload.strategy} offload. {remedy} from: auto, "
                f"{', '.join(STRATEGIES)}."
            )
        if self.is_sparse:
            raise InputError(f"{self.file} {NO_SPARSE_KERNEL}")

    def check_fit(self, model: nn.Module) -> None:
        """The model may be on the meta device."""
        if _FUSED in vars(model):
            raise InputError("FastH3 is already fused into this model. Load the model again.")
        parameters = dict(model.named_parameters())
        for name, parts in self._parts.items():
            if name not in parameters:
                raise self._damaged(f"has the unknown tensor {min(parts.values())}")
            shape = tuple(parameters[name].shape)
            rank = self._shapes.get(parts.get("lora_A.weight", ""), ())[:1]
            wanted = {"lora_A.weight": (*rank, *shape[1:]), "lora_B.weight": (shape[0], *rank)}
            for ending, key in parts.items():
                fits = self._shapes[key] == wanted.get(ending, shape)
                if not fits or (ending in wanted and len(shape) != 2):
                    own = list(self._shapes[key])
                    raise self._damaged(f"has the wrong shape, {own}, for {key} of {list(shape)}")
        blocks, edited = (
            {match[0] for name in names if (match := _BLOCK.match(name))}
            for names in (parameters, self._parts)
        )
        if blocks - edited:
            raise self._damaged(f"has no edit for the block {min(blocks - edited)}")

    def fuse(self, model: nn.Module) -> None:
        """A model whose fusion fails must be dropped."""
        self.check_fit(model)
        vars(model)[_FUSED] = True
        with safe_open(self.file, "pt") as opened:
            for name, parts in self._parts.items():
                own = {end: self._finite(key, opened.get_tensor(key)) for end, key in parts.items()}
                up, down = own.pop("lora_B.weight", None), own.pop("lora_A.weight", None)
                terms = [] if up is None else [Term(1.0, up, down)]
                terms += [Term(1.0, whole.reshape(len(whole), -1)) for whole in own.values()]
                parameter = model.get_parameter(name)
                # A copy, since the loader maps the checkpoint's file.
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
                Edit.stack(terms).apply(parameter.data)

    def _finite(self, key: str, tensor: Tensor) -> Tensor:
        if not (tensor.is_floating_point() and tensor.float().isfinite().all()):
            raise self._damaged(f"has values that are not finite floats in {key}")
        return tensor

    def _damaged(self, problem: str) -> InputError:
        return InputError(
            f"The FastH3 adapter {self.file} {problem}. Check that it is whole, and made for this "
            "checkpoint."
        )


LORA_CONVERTERS: dict[str, object] = {}
