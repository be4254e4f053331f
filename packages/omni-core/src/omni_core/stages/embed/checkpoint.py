"""Finds, checks and loads an embedding model's files."""

import inspect
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.checkpoints.checks import check_quantization, check_vocabulary
from omni_core.checkpoints.pretrained import explaining_failures, load_checked, read_config
from omni_core.checkpoints.repository import Repository, join
from omni_core.checkpoints.sentence_model import DenseConfig, read_sentence_model
from omni_core.checkpoints.weights import TRANSFORMERS, choose_weights, require_variant
from omni_core.config.settings import Settings
from omni_core.stages.embed.pooling import DenseLayer, UnitLength, VectorHead
from omni_core.weights.quantized.conversion import check_model


class EmbeddingCheckpoint:
    """An EmbeddingCheckpoint refuses, as it is created, whatever needs no weights to know."""

    def __init__(self, repository: Repository, settings: Settings) -> None:
        self.name = repository.name
        self.steps = read_sentence_model(repository)
        self._settings = settings
        subfolder = self.steps.folder
        self._folder = repository.folder / subfolder
        declared = repository.read_json(join(subfolder, "config.json")).get("quantization_config")
        check_quantization(self.name, declared, is_transformers=True)
        repository.download_metadata(subfolder, with_code=settings.trust_remote_code)
        check_vocabulary(repository, subfolder)
        self.config = read_config(self.name, self._folder, settings.trust_remote_code)
        self._class, self._class_options = self._choose_class()

        self._weights = choose_weights(repository, subfolder, settings, TRANSFORMERS)
        require_variant(repository, [subfolder], settings.variant)
        self._dense_weights = {
            module.folder: choose_weights(repository, module.folder, settings, TRANSFORMERS)
            for module in self.steps.head
            if isinstance(module.config, DenseConfig)
        }
        if settings.quantization:
            check_model(self.skeleton(), settings.quantization)

    def download(self) -> "EmbeddingCheckpoint":
        """Downloads the weights, with the encoder's last: a cached copy that has those is whole."""
        for weights in (*self._dense_weights.values(), self._weights):
            weights.download()
        return self

    def skeleton(self) -> nn.Module:
        """Returns the encoder on the meta device."""
        with explaining_failures(self.name), torch.device("meta"):
            if hasattr(self._class, "from_config"):
                model: nn.Module = self._class.from_config(self.config, **self._class_options)
            else:
                model = self._class(self.config, **self._class_options)
        return model

    def load_encoder(self) -> Any:
        """Loads the transformers model that makes each token's state."""
        options = dict(self._class_options)
        has_stored_pooler = any("pooler." in name for name in self._weights.tensor_names())
        if "add_pooling_layer" in options:  # transformers would warn of weights that it left out.
            options["add_pooling_layer"] = has_stored_pooler
        with explaining_failures(self.name):
            model = load_checked(
                self._class.from_pretrained,
                self._folder,
                self._weights,
                config=self.config,
                dtype=getattr(torch, self._settings.dtype),
                **options,
            )
        if options.get("add_pooling_layer"):
            model.pooler = None
        model.config.use_cache = False
        return model.eval().requires_grad_(False)

    def load_tokenizer(self) -> Any:
        """Loads the tokenizer."""
        from transformers import AutoTokenizer

        with explaining_failures(self.name):
            tokenizer = AutoTokenizer.from_pretrained(
                self._folder, trust_remote_code=self._settings.trust_remote_code
            )
        if tokenizer.chat_template and not self.steps.states_its_inputs:
            raise InputError(
                f"{self.name!r} has a chat template and no modules.json, so sentence-transformers "
                "would embed each text as a conversation, which omni does not do. Choose a model "
                "that was trained for embeddings."
            )
        return tokenizer

    def load_head(self) -> VectorHead:
        """Loads the steps from token states to a vector."""
        width = self.config.get_text_config().hidden_size * len(self.steps.pooling.pooling_mode)
        layers: list[nn.Module] = []
        for folder, config in self.steps.head:
            if not isinstance(config, DenseConfig):
                layers.append(UnitLength())
                continue
            if config.in_features != width:
                raise InputError(
                    f"{folder} of {self.name!r} takes {config.in_features} numbers, and is given "
                    f"{width}. Check that its modules belong together."
                )
            layer = DenseLayer(config)
            with explaining_failures(f"{self.name}/{folder}"):
                layer.load_state_dict(self._dense_tensors(folder))
            layers.append(layer)
            width = config.out_features
        head = VectorHead(self.steps.pooling.pooling_mode, layers, width)
        return head.eval().requires_grad_(False)

    def _dense_tensors(self, folder: str) -> dict[str, Tensor]:
        weights = self._dense_weights[folder]
        path = weights.repository.path(weights.entry)
        if not weights.is_pickled:
            return load_file(path)
        tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True)
        return tensors

    def _choose_class(self) -> tuple[Any, dict[str, Any]]:
        """Returns the class with no task's head, and the arguments with which it is created."""
        from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING, AutoModel

        config = self.config
        has_own_code = "AutoModel" in (getattr(config, "auto_map", None) or ())
        if has_own_code and self._settings.trust_remote_code:
            return AutoModel, {"trust_remote_code": True}
        encoder_class = MODEL_FOR_TEXT_ENCODING_MAPPING.get(type(config), None)
        if encoder_class is not None and encoder_class.__name__.endswith("EncoderModel"):
            return encoder_class, {}
        model_class = MODEL_MAPPING.get(type(config), None)
        reads_more_than_text = config.get_text_config() is not config
        if not isinstance(model_class, type) or config.is_encoder_decoder or reads_more_than_text:
            raise InputError(
                f"{self.name!r} is a {config.model_type} model. An embed stage runs a text encoder "
                "or decoder, or T5's encoder. Choose another, or run it with sentence-transformers."
            )
        # Nothing reads BERT's own pooler, and many checkpoints have no weights for it.
        has_pooler = "add_pooling_layer" in inspect.signature(model_class).parameters
        return model_class, {"add_pooling_layer": False} if has_pooler else {}
