"""Opens a Qwen Omni checkpoint, of which each stage loads only its own part."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_loaded
from omni_core.checkpoints.find import open_model
from omni_core.checkpoints.pretrained import (
    check_stated_quantization,
    explaining_failures,
    find_weights,
)
from omni_core.checkpoints.repository import Repository
from omni_core.config.settings import Settings

_CLASSES = {
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniForConditionalGeneration",
}
_EMBEDDINGS = "thinker.model.embed_tokens.weight"
_SPEAKERS = "spk_dict.pt"


def check_transformers() -> None:
    """Earlier releases nest the Thinker's modules otherwise, and take other rope positions."""
    if tuple(map(int, (found := version("transformers")).split(".")[:2])) < (5, 25):
        raise InputError(f"Qwen Omni needs transformers 5.25 or later, not {found}. Upgrade it.")


class Parts:
    """The parts that speak. Without `weights`, they are checked and cannot be loaded."""

    def __init__(self, model: str, settings: Settings, weights: bool = True) -> None:
        check_transformers()
        self._name, self._settings = model, settings
        open_model(model, settings.revision, partial(self._read, wants_weights=weights))

    def _read(self, repository: Repository, wants_weights: bool) -> None:
        from transformers import AutoConfig

        self._folder = repository.folder
        if repository.read_json("config.json").get("model_type") not in _CLASSES:
            raise InputError(f"This stage needs Qwen3-Omni or Qwen2.5-Omni, not {self._name!r}.")
        with explaining_failures(self._name):
            self.config: Any = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        self.is_qwen3: bool = self.config.model_type == "qwen3_omni_moe"
        if not self.config.enable_audio_output:
            raise InputError(f"{self._name} cannot speak. Remove its talker and vocoder stages.")
        check_stated_quantization(repository)
        repository.download_metadata()
        if not self.is_qwen3:
            repository.path(_SPEAKERS)
        self._weights = find_weights(repository, self._settings)
        if self._weights.is_pickled:
            raise InputError(f"{self._name} is pickled, but it can only speak from safetensors.")
        if wants_weights:
            self._files = self._weights.download()

    def load(self, name: str, device: torch.device, dtype: str | None = None) -> Any:
        """`name` is "talker", "code2wav" or "token2wav"."""
        import transformers

        whole: Any = getattr(transformers, _CLASSES[self.config.model_type])

        class Part(whole):  # type: ignore[misc]
            """Only the whole model knows how the checkpoint's names become its weights."""

            __module__ = whole.__module__  # transformers converts no names for others' classes.

            def post_init(self) -> None:
                for other in self._modules.keys() - {name}:
                    delattr(self, other)
                super().post_init()
                self._keys_to_ignore_on_load_unexpected = {rf"^(?!{name}\.)"}

        with explaining_failures(self._name):
            model, report = super(whole, Part).from_pretrained(  # type: ignore[misc]
                self._folder,
                config=self.config,
                dtype=getattr(torch, dtype or self._settings.dtype),
                output_loading_info=True,
                **self._weights.loader_options,
            )
        check_loaded(self._name, model, report)
        return getattr(model, name).to(device).eval().requires_grad_(False)

    def text_embeddings(self, tokens: Sequence[int]) -> Tensor:
        """Those rows of the Thinker's table, with no others read."""
        for file in self._files:
            with safe_open(file, "pt") as weights:
                if _EMBEDDINGS in weights.keys():  # noqa: SIM118
                    table = weights.get_slice(_EMBEDDINGS)
                    return torch.cat([table[token : token + 1] for token in tokens])
        raise InputError(f"{self._name} lacks {_EMBEDDINGS}. Download or copy it again.")

    def speakers(self) -> dict[str, dict[str, Any]]:
        """Qwen2.5-Omni's. The file is a pickle, so nothing but tensors and plain data is read."""
        try:
            return dict(torch.load(self._folder / _SPEAKERS, "cpu", weights_only=True))
        except Exception as error:
            raise InputError(
                f"Could not read {_SPEAKERS} of {self._name} ({type(error).__name__}). It must "
                "hold only tensors and plain data. Download it again."
            ) from error
