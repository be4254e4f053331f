"""Reads how an embedding model turns text into a vector, from sentence-transformers' files.

That library saves a list of modules in modules.json, each with a folder for its settings. Whatever
in them could change a vector is either read here or refused by name. Nothing here imports torch.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from omni_core.checkpoints.repository import Repository, join
from omni_core.plugin.errors import InputError, summarize

log = logging.getLogger("omni_core")

PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_MODULES_FILE = "modules.json"
_LIBRARY_PREFIX = "sentence_transformers."
_TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_MODE_OF_SWITCH = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""The older spelling of pooling modes, in the order in which their vectors are joined."""
_TEXT_ALONE = {"text": {"method": "forward", "method_output_name": "last_hidden_state"}}
_NEUTRAL_VALUES = {
    "transformer_task": "feature-extraction",
    "modality_config": _TEXT_ALONE,
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
}
"""The settings that are not read, each with the value under which it changes nothing."""
_HINTS = ("unpad_inputs", "embedding_dimension", "word_embedding_dimension")
_ENCODER_ENDINGS = ("Model", "ForMaskedLM", "ForPreTraining")
_REMEDY = "Choose another model, or run this one with sentence-transformers."


class _ModuleEntry(BaseModel):
    path: str
    type: str


class _ModuleConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")


class TransformerConfig(_ModuleConfig):
    """A TransformerConfig says how text is prepared for the model that makes its token states."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class PoolingConfig(_ModuleConfig):
    """A PoolingConfig says how a text's token states become one vector."""

    pooling_mode: Annotated[tuple[PoolingMode, ...], Field(min_length=1)]
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        switched_on = [mode for switch, mode in _MODE_OF_SWITCH.items() if config.get(switch)]
        modes = config.get("pooling_mode") or switched_on or "mean"
        others = {key: value for key, value in config.items() if key not in _MODE_OF_SWITCH}
        return others | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class DenseConfig(_ModuleConfig):
    """A DenseConfig describes a linear layer that follows the pooling."""

    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class NormalizeConfig(_ModuleConfig):
    """A NormalizeConfig stands for scaling each vector to a length of 1."""


class PromptsConfig(BaseModel):
    """A PromptsConfig holds what config_sentence_transformers.json says about all the modules."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: Literal["SentenceTransformer"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class HeadModule(NamedTuple):
    """A HeadModule is a step after the pooling."""

    folder: str
    config: DenseConfig | NormalizeConfig


class SentenceModel(NamedTuple):
    """A SentenceModel lists the steps from a text to its vector."""

    folder: str
    """The subfolder with the transformers model and its tokenizer, which is usually the root."""
    transformer: TransformerConfig
    pooling: PoolingConfig
    head: tuple[HeadModule, ...]
    prompts: PromptsConfig
    states_its_inputs: bool
    """If it does not, sentence-transformers puts text through any chat template that it has."""


_Config = TypeVar("_Config", bound=BaseModel)


def has_modules(repository: Repository) -> bool:
    """Returns whether sentence-transformers saved the model."""
    return repository.has(_MODULES_FILE)


def is_plain_encoder(config: Mapping[str, Any]) -> bool:
    """Returns whether a config.json is that of a text encoder like BERT, with no task's head."""
    architectures = config.get("architectures") or [""]
    if not str(architectures[0]).endswith(_ENCODER_ENDINGS) or config.get("is_encoder_decoder"):
        return False
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    is_t5_encoder = str(architectures[0]).endswith("T5EncoderModel")
    return is_t5_encoder or config.get("model_type") in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def read_sentence_model(repository: Repository) -> SentenceModel:
    """Returns a model's steps. It downloads only their settings."""
    if not has_modules(repository):
        return _with_default_pooling(repository)
    prompts = _read_config(repository, "config_sentence_transformers.json", PromptsConfig)
    if prompts.default_prompt_name not in (None, "query", "document", *prompts.prompts):
        raise InputError(
            f"{repository.name!r} has no prompt for its `default_prompt_name`, "
            f"{prompts.default_prompt_name!r}. Correct its config_sentence_transformers.json."
        )
    modules = _read_modules(repository)
    if [kind for kind, _ in modules[:2]] != ["Transformer", "Pooling"]:
        raise _unsupported_modules(repository, modules)
    (_, folder), (_, pooling_folder), *others = modules

    head = []
    for kind, path in others:
        name = join(path, "config.json")
        if kind == "Dense":
            repository.path(name)
            head.append(HeadModule(path, _read_config(repository, name, DenseConfig)))
        elif kind == "Normalize":
            head.append(HeadModule(path, _read_config(repository, name, NormalizeConfig)))
        elif kind != "Dropout":
            raise _unsupported_modules(repository, modules)

    names = [join(folder, name) for name in _TRANSFORMER_FILES]
    transformer_file = next(filter(repository.has, names), names[0])
    pooling_file = join(pooling_folder, "config.json")
    repository.path(pooling_file)
    return SentenceModel(
        folder=folder,
        transformer=_read_config(repository, transformer_file, TransformerConfig),
        pooling=_read_config(repository, pooling_file, PoolingConfig),
        head=tuple(head),
        prompts=prompts,
        states_its_inputs=True,
    )


def _with_default_pooling(repository: Repository) -> SentenceModel:
    """Returns the steps that sentence-transformers gives a model which it did not save."""
    config = repository.read_json("config.json")
    architecture = str((config.get("architectures") or [""])[0])
    is_causal = architecture.endswith("ForCausalLM") and config.get("is_causal", True)
    mode: PoolingMode = "lasttoken" if is_causal else "mean"
    if repository.is_partial:
        log.warning(
            "The cached copy of %s has no %s, so it gets %s pooling. If the hub's has one, start "
            "once with the hub in reach.",
            *(repository.name, _MODULES_FILE, mode),
        )
    pooling = PoolingConfig(pooling_mode=(mode,))
    return SentenceModel("", TransformerConfig(), pooling, (), PromptsConfig(), False)


def _read_modules(repository: Repository) -> list[tuple[str, str]]:
    """Returns each module's kind and folder. The library's own kinds lose their package's name."""
    file = repository.path(_MODULES_FILE)
    try:
        entries = TypeAdapter(list[_ModuleEntry]).validate_python(json.loads(file.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        problem = summarize(error)
        raise InputError(f"{file} is damaged ({problem}). Download or copy it again.") from None
    modules = []
    for entry in entries:
        path = PurePosixPath(entry.path)
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{file} names {entry.path!r}, outside the model. Correct it.")
        is_built_in = entry.type.startswith(_LIBRARY_PREFIX)
        kind = entry.type.rpartition(".")[2] if is_built_in else entry.type
        modules.append((kind, "/".join(path.parts)))
    return modules


def _unsupported_modules(repository: Repository, modules: list[tuple[str, str]]) -> InputError:
    kinds = ", ".join(kind for kind, _ in modules) or "none"
    return InputError(
        f"The modules of {repository.name!r} are {kinds}. omni runs a Transformer, then Pooling, "
        f"and then any of Dense, Dropout and Normalize. {_REMEDY}"
    )


def _read_config(repository: Repository, name: str, config_class: type[_Config]) -> _Config:
    """Returns a file's settings, or the defaults if there is no such file."""
    content = repository.read_json(name) if repository.has(name) else {}
    try:
        config = config_class.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        found = "no" if problem["type"] == "missing" else f"{problem['input']!r:.100} as its"
        raise InputError(
            f"{name} of {repository.name!r} has {found} `{key}` ({problem['msg']}). {_REMEDY}"
        ) from None
    neutral = dict(_NEUTRAL_VALUES)
    if config_class is TransformerConfig:
        neutral["module_output_name"] = "token_embeddings"
    for key, value in (config.model_extra or {}).items():
        if value and key not in _HINTS and value != neutral.get(key):
            raise InputError(
                f"{name} of {repository.name!r} sets `{key}` to {value!r:.200}, which omni does "
                f"not apply. {_REMEDY}"
            )
    return config
