"""Reads a request's pictures and sounds, and has the stock processor and encoders embed them."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image

from omni_core.api import InputError
from omni_core.media.audio import read_audio
from omni_core.media.images import is_image, read_image
from omni_core.media.samples import Samples
from omni_core.media.video import is_video
from omni_core.options.checks import text
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.stages.sight.pictures import MAX_PICTURES, MAX_PIXELS, refuse_string
from omni_core.stages.text.engine import Prompt

MAX_MEDIA = MAX_PICTURES
MAX_SECONDS = 2400
MIN_SECONDS = 0.1
_MAX_PADDED_SECONDS = 4 * MAX_SECONDS  # The processor pads every sound to the longest.
_BAD_PART = (
    'Each part of a message must be {"type": "text", "text": TEXT}, {"type": "image_url", '
    '"image_url": {"url": PICTURE}} or {"type": "input_audio", "input_audio": {"data": SOUND}}.'
)


class RequestMedia:
    """Collects one request's pictures and sounds, in the order in which they are read."""

    def __init__(self, processor: Any, max_model_len: int) -> None:
        self._max_model_len = max_model_len
        self.pictures: list[Image.Image] = []
        self.sounds: list[Samples] = []
        self._processor = processor
        self.rate = processor.feature_extractor.sampling_rate

    def part(self, part: Any) -> dict[str, str]:
        """Reads one part of a message, and returns it as the chat template takes it."""
        match part:
            case {"type": "text", "text": content}:
                return {"type": "text", "text": text("content", content)}
            case {"type": "image_url", "image_url": {"url": source}}:
                return self._add_picture(refuse_string(source))
            case {"type": "input_audio", "input_audio": {"data": source}}:
                return self._add_sound(refuse_string(source))
        raise InputError(_BAD_PART)

    def input(self, source: object) -> dict[str, str]:
        """Reads a picture or a sound that is the request's input, and returns its template part."""
        return self._add_picture(source) if is_image(source) else self._add_sound(source)

    def processed(self, tokens: list[int]) -> Mapping[str, Any]:
        """Returns the processor's output, for a prompt that has one placeholder for each item."""
        self._check_placeholders(tokens)
        if not (self.pictures or self.sounds):
            return {"input_ids": torch.tensor([tokens])}
        # The processor takes only text, in which it would read a token's name as that token.
        tokenizer = self._processor.tokenizer
        prompt = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if tokenizer.encode(prompt, add_special_tokens=False, verbose=False) != tokens:
            raise InputError(
                "Beside pictures or sounds, the text cannot name a control token of the model, "
                f"such as {tokenizer.eos_token}. Take it out."
            )
        try:
            self._check_room()
            inputs: Mapping[str, Any] = self._processor(
                text=prompt,
                images=self.pictures or None,
                audio=self.sounds or None,
                return_tensors="pt",
            )
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The model's processor refused this ({summarize(error)}).") from error
        return inputs

    def _check_placeholders(self, tokens: list[int]) -> None:
        processor = self._processor
        expected_counts = {
            processor.video_token: 0,
            processor.image_token: len(self.pictures),
            processor.vision_bos_token: len(self.pictures),
            processor.audio_token: len(self.sounds),
            processor.audio_bos_token: len(self.sounds),
        }
        for name, count in expected_counts.items():
            if tokens.count(processor.tokenizer.convert_tokens_to_ids(name)) != count:
                raise InputError(
                    f"The prompt's {name} tokens do not match its pictures and sounds. Put "
                    "pictures and sounds only in the user's messages."
                )

    def _check_room(self) -> None:
        """Refuses too much media before the processor runs, as its output could fill the memory."""
        longest_sound = max((len(sound) for sound in self.sounds), default=0)
        if len(self.sounds) * longest_sound > _MAX_PADDED_SECONDS * self.rate:
            raise InputError("There are too many sounds beside one so long. Cut it, or give fewer.")
        image_processor = self._processor.image_processor
        patches = sum(
            image_processor.get_number_of_image_patches(picture.height, picture.width, {})
            for picture in self.pictures
        )
        tokens = patches // image_processor.merge_size**2
        if tokens >= self._max_model_len:
            raise ContextLengthError(
                f"The pictures come to {tokens} tokens, and the prompt must fit in "
                f"{self._max_model_len} (`max_model_len`). Give fewer or smaller ones."
            )

    def _add_picture(self, source: Any) -> dict[str, str]:
        self._check_count()
        self.pictures.append(read_image(source))
        if sum(picture.width * picture.height for picture in self.pictures) > MAX_PIXELS:
            raise InputError(f"The pictures have over {MAX_PIXELS} pixels in all. Shrink them.")
        return {"type": "image"}

    def _add_sound(self, source: object) -> dict[str, str]:
        self._check_count()
        if is_video(source):
            raise InputError("Video input is not available. Give its frames and its sound apart.")
        room = MAX_SECONDS * self.rate - sum(map(len, self.sounds))
        if self._processor.audio_kwargs.get("truncation", True):  # It would do so silently.
            room = min(room, self._processor.feature_extractor.n_samples)
        blocks = []
        length = 0
        with closing(read_audio(source, self.rate)) as reading:
            for block in reading:
                length += len(block)
                if length > room:
                    raise InputError(f"A sound is too long. Cut it to {room // self.rate} seconds.")
                blocks.append(block)
        if length < MIN_SECONDS * self.rate:
            raise InputError(f"A sound is too short. Give at least {MIN_SECONDS} seconds.")
        self.sounds.append(np.concatenate(blocks))
        return {"type": "audio"}

    def _check_count(self) -> None:
        if len(self.pictures) + len(self.sounds) >= MAX_MEDIA:
            raise InputError(f"Give {MAX_MEDIA} pictures and sounds at most.")


def audio_lengths(inputs: Mapping[str, Any]) -> Any:
    """Returns the length of each sound's features, or None if the inputs have no sound."""
    mask = inputs.get("feature_attention_mask")
    return None if mask is None else mask.sum(1)


def encode_media(thinker: Any, inputs: Mapping[str, Any]) -> Prompt:
    """Runs the encoders on the processor's output, and returns the language model's prompt.

    This is what the stock Thinker does before it calls its language model.
    """
    ids = inputs["input_ids"]
    config = thinker.config
    device = thinker.device
    is_image_token = ids[0] == config.image_token_id
    is_audio_token = ids[0] == config.audio_token_id
    rows = (is_image_token | is_audio_token).nonzero()[:, 0]
    width = config.text_config.hidden_size
    embeddings = torch.empty(len(rows), width, dtype=thinker.dtype, device=device)
    deepstack = positions = None

    features = inputs.get("input_features")
    if features is not None:
        mask = inputs["feature_attention_mask"].to(device)
        audio = thinker.get_audio_features(features.to(embeddings), mask, return_dict=True)
        embeddings[is_audio_token[rows]] = audio.last_hidden_state.to(embeddings)

    grids = inputs.get("image_grid_thw")
    if grids is not None:
        pixels = inputs["pixel_values"].to(device)
        images = thinker.get_image_features(pixels, grids.to(device), return_dict=True)
        embeddings[is_image_token[rows]] = torch.cat(images.pooler_output).to(embeddings)
        layers = getattr(images, "deepstack_features", None)
        if layers:
            deepstack = embeddings.new_zeros(len(rows), len(layers), width)
            by_layer = torch.stack([torch.cat(layer) for layer in layers], 1)
            deepstack[is_image_token[rows]] = by_layer.to(embeddings)
        batch_positions, _ = thinker.get_rope_index(
            ids, grids, attention_mask=torch.ones_like(ids), audio_seqlens=audio_lengths(inputs)
        )
        positions = batch_positions[:, 0]

    return Prompt(
        tokens=ids[0].tolist(),
        embeddings=embeddings,
        rows=rows.tolist(),
        deepstack=deepstack,
        positions=positions,
    )
