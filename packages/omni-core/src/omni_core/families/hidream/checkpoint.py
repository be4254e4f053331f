"""Opens HiDream-I1 together with the Llama that its makers' repositories leave out."""

from dataclasses import replace
from typing import Any

from omni_core.api import InputError, OmniError
from omni_core.checkpoints.checks import check_vocabulary
from omni_core.checkpoints.file_names import names_file
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.lone_components import open_borrowed
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.pretrained import explaining_failures
from omni_core.checkpoints.repository import Repository, read_json
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.hidream.keys import MAKERS_LLAMA

_ENCODER = "text_encoder_4"
_TOKENIZER = "tokenizer_4"
_REMEDY = (
    "Give a copy of Llama-3.1-8B-Instruct, as a folder or an id, with --auxiliary-text-encoder."
)


def open_checkpoint(config: StageConfig, weights: bool) -> Checkpoint:
    """Returns the pipeline with all four text encoders. Without `weights`, it downloads none."""
    model, settings = config.model or "", config.settings
    llama = config.values.get("auxiliary_text_encoder")
    replacement = settings.components.get(_ENCODER)
    if isinstance(replacement, str) and not names_file(replacement):
        if llama is not None:
            raise InputError(
                f"Both `auxiliary_text_encoder` and `components` name the {_ENCODER}. Remove one."
            )
        others = {name: each for name, each in settings.components.items() if name != _ENCODER}
        llama, settings = replacement, replace(settings, components=others)
    # A single file is this family's only by its base, which its revision does not apply to.
    base = (settings.base_model, None) if settings.base_model else (model, settings.revision)
    if llama is None and open_model(*base, _has_llama):
        return Checkpoint(model, settings, weights)
    llama = llama or MAKERS_LLAMA
    try:
        needs_weights = weights and _ENCODER not in settings.components
        encoder = open_borrowed(llama, _ENCODER, "LlamaForCausalLM", settings, needs_weights)
        tokenizer = _load_tokenizer(Repository(llama, encoder.folder)) if weights else None
    except OmniError as error:
        message = f"HiDream-I1 needs Llama as its fourth text encoder. {error} {_REMEDY}"
        raise type(error)(message) from error
    checkpoint = Checkpoint(
        model, settings, weights, borrowed={_ENCODER: encoder}, arguments={_TOKENIZER: tokenizer}
    )
    _check_fit(llama, checkpoint)
    return checkpoint


def _has_llama(repository: Repository) -> bool:
    """The makers' index lists the encoder all the same, so only its folder tells."""
    repository.path("model_index.json")  # It raises if this snapshot is too partial to judge.
    return repository.has_folder(_ENCODER)


def _load_tokenizer(repository: Repository) -> Any:
    from transformers import AutoTokenizer

    check_vocabulary(repository, "")
    with explaining_failures(repository.name):
        return AutoTokenizer.from_pretrained(repository.folder, trust_remote_code=False)


def _check_fit(name: str, checkpoint: Checkpoint) -> None:
    """Refuses a language model whose hidden states the transformer cannot read."""
    llama = read_json(checkpoint.models[_ENCODER].folder / "config.json")
    transformer = read_json(checkpoint.models["transformer"].folder / "config.json")
    width = transformer["caption_channels"][1]
    layers = max(transformer["llama_layers"]) + 1
    kind, its_width = llama.get("model_type"), llama.get("hidden_size")
    its_layers = llama.get("num_hidden_layers", 0)
    if kind != "llama" or its_width != width or its_layers < layers:
        raise InputError(
            f"HiDream-I1 reads {layers} layers of a Llama that is {width} wide, and {name!r} is a "
            f"{kind} model of {its_layers} layers that is {its_width} wide. {_REMEDY}"
        )
