"""Opens a Qwen Omni checkpoint, of which each stage loads only its own part."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from omni_core.api import InputError
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_model_quantization,
    explaining_failures,
    find_weights,
    load_checked,
    read_config,
)
from omni_core.checkpoints.repository import Repository
from omni_core.config.settings import Settings
from omni_core.internals.loading import load_submodel

MODEL_CLASSES = {
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniForConditionalGeneration",
}
_EMBEDDING_TABLE = "thinker.model.embed_tokens.weight"
_SPEAKERS_FILE = "spk_dict.pt"


def check_transformers() -> None:
    """Refuses an old transformers, whose Thinker has other modules and other rope positions."""
    installed = version("transformers")
    major, minor = installed.split(".")[:2]
    if (int(major), int(minor)) < (5, 25):
        raise InputError(
            f"Qwen Omni needs transformers 5.25 or later, not {installed}. Upgrade it."
        )


class SpeechCheckpoint:
    """Loads the parts of a checkpoint that make speech, each by itself.

    Without `weights`, it only checks the checkpoint, and can load nothing.
    """

    def __init__(self, model: str, settings: Settings, weights: bool = True) -> None:
        check_transformers()
        self._name = model
        self._settings = settings
        open_model(model, settings.revision, partial(self._read, wants_weights=weights))

    def _read(self, repository: Repository, wants_weights: bool) -> None:
        self._folder = repository.folder
        if repository.read_json("config.json").get("model_type") not in MODEL_CLASSES:
            raise InputError(f"This stage needs Qwen3-Omni or Qwen2.5-Omni, not {self._name!r}.")
        self.config = read_config(self._name, self._folder, trust_remote_code=False)
        self.is_qwen3: bool = self.config.model_type == "qwen3_omni_moe"
        if not self.config.enable_audio_output:
            raise InputError(f"{self._name} cannot speak. Remove its talker and vocoder stages.")
        check_model_quantization(repository)
        repository.download_metadata()
        if not self.is_qwen3:
            repository.path(_SPEAKERS_FILE)
        self._weights = find_weights(repository, self._settings)
        if self._weights.is_pickled:
            raise InputError(f"{self._name} is pickled, but it can only speak from safetensors.")
        if wants_weights:
            self._files = self._weights.download()

    def load(self, name: str, device: torch.device, dtype: str | None = None) -> Any:
        """Loads the part called "talker", "code2wav" or "token2wav" onto the device."""
        import transformers

        model_class = getattr(transformers, MODEL_CLASSES[self.config.model_type])
        from_pretrained = partial(load_submodel, model_class, name)
        torch_dtype = getattr(torch, dtype or self._settings.dtype)
        with explaining_failures(self._name):
            model = load_checked(
                from_pretrained, self._folder, self._weights, config=self.config, dtype=torch_dtype
            )
        return getattr(model, name).to(device).eval().requires_grad_(False)

    def text_embeddings(self, tokens: Sequence[int]) -> Tensor:
        """Returns these rows of the Thinker's embedding table, without reading the others."""
        return self.embedding_table()[list(tokens)]

    def embedding_table(self) -> Tensor:
        """Returns the Thinker's embedding table, mapped from its file, in its stored dtype."""
        for file in self._files:
            with safe_open(file, "pt") as weights:
                if _EMBEDDING_TABLE in weights.keys():  # noqa: SIM118
                    table: Tensor = weights.get_tensor(_EMBEDDING_TABLE)
                    return table
        raise InputError(f"{self._name} lacks {_EMBEDDING_TABLE}. Download or copy it again.")

    def speakers(self) -> dict[str, dict[str, Any]]:
        """Returns Qwen2.5-Omni's voices. Of their pickle, only tensors and plain data are read."""
        try:
            return dict(torch.load(self._folder / _SPEAKERS_FILE, "cpu", weights_only=True))
        except Exception as error:
            raise InputError(
                f"Could not read {_SPEAKERS_FILE} of {self._name} ({type(error).__name__}). It "
                "must hold only tensors and plain data. Download it again."
            ) from error
