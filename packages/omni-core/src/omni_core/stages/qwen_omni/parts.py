"""Opens a Qwen Omni checkpoint, of which each stage loads only its own part."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor

from omni_core.api import InputError
from omni_core.checkpoints.text import weights_folder
from omni_core.config.settings import Settings
from omni_core.plugin.errors import summarize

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
    def __init__(self, model: str, settings: Settings) -> None:
        from transformers import AutoConfig

        check_transformers()
        local = Path(model).expanduser()
        self._source = local if local.is_dir() else model
        try:
            self.config: Any = AutoConfig.from_pretrained(self._source, trust_remote_code=False)
        except Exception as error:
            raise self._unreadable(error) from error
        if self.config.model_type not in _CLASSES:
            raise InputError(f"This stage needs Qwen3-Omni or Qwen2.5-Omni, not {model!r}.")
        self.is_qwen3: bool = self.config.model_type == "qwen3_omni_moe"
        self._settings = settings

    def load(self, name: str, device: torch.device, dtype: str | None = None) -> Any:
        """`name` is "talker", "code2wav" or "token2wav"."""
        import transformers

        if not self.config.enable_audio_output:
            raise InputError(f"{self._source} cannot speak. Remove its talker and vocoder stages.")
        whole: Any = getattr(transformers, _CLASSES[self.config.model_type])

        class Part(whole):  # type: ignore[misc]
            """Only the whole model knows how the checkpoint's names become its weights."""

            __module__ = whole.__module__  # transformers converts no names for others' classes.

            def post_init(self) -> None:
                for other in self._modules.keys() - {name}:
                    delattr(self, other)
                super().post_init()
                self._keys_to_ignore_on_load_unexpected = {rf"^(?!{name}\.)"}

        try:
            model, report = super(whole, Part).from_pretrained(  # type: ignore[misc]
                weights_folder(self._source, allow_pickle=False),
                config=self.config,
                dtype=getattr(torch, dtype or self._settings.dtype),
                use_safetensors=True,
                output_loading_info=True,
            )
        except (InputError, MemoryError):
            raise
        except Exception as error:
            raise self._unreadable(error) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self._source} lacks weights such as {missing[0]}. Get it again.")
        return getattr(model, name).to(device).eval().requires_grad_(False)

    def text_embeddings(self, tokens: Sequence[int]) -> Tensor:
        """Those rows of the Thinker's table, with no others read."""
        folder, file = weights_folder(self._source, allow_pickle=False), "model.safetensors"
        if not (folder / file).is_file():
            index = json.loads((folder / f"{file}.index.json").read_bytes())
            file = index["weight_map"][_EMBEDDINGS]
        with safe_open(folder / file, "pt") as weights:
            table = weights.get_slice(_EMBEDDINGS)
            return torch.cat([table[token : token + 1] for token in tokens])

    def speakers(self) -> dict[str, dict[str, Any]]:
        """Qwen2.5-Omni's. The file is a pickle, so nothing but tensors and plain data is read."""
        source = self._source
        try:
            is_local = isinstance(source, Path)
            path = Path(source, _SPEAKERS) if is_local else hf_hub_download(str(source), _SPEAKERS)
            return dict(torch.load(path, "cpu", weights_only=True))
        except Exception as error:
            raise InputError(
                f"Could not read {_SPEAKERS} of {source} ({type(error).__name__}). It must hold "
                "only tensors and plain data. Download it again."
            ) from error

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(
            f"Could not load {self._source} ({summarize(error)}). Check its name and files, and "
            "the network."
        )
