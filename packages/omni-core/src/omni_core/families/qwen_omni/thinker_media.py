"""Reads a request's pictures and sounds, and has the stock processor and encoders embed them."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image

from omni_core.api import InputError
from omni_core.media.audio import Samples, read_audio
from omni_core.media.images import is_image, read_image
from omni_core.media.video import is_video
from omni_core.options.checks import text
from omni_core.plugin.errors import ContextLengthError, summarize
from omni_core.stages.text.engine import Prompt

MAX_MEDIA = 64
MAX_PIXELS = 2**28
MAX_SECONDS = 2400
MIN_SECONDS = 0.1
_PARTS = (
    'Each part of a message must be {"type": "text", "text": TEXT}, {"type": "image_url", '
    '"image_url": {"url": PICTURE}} or {"type": "input_audio", "input_audio": {"data": SOUND}}.'
)


class Media:
    """One request's, in the order in which they are read. Each becomes a chat template's part."""

    def __init__(self, processor: Any, longest: int) -> None:
        """`longest` is the engine's `max_model_len`."""
        self._longest = longest
        self.pictures: list[Image.Image] = []
        self.sounds: list[Samples] = []
        self._processor, self.rate = processor, processor.feature_extractor.sampling_rate

    def part(self, part: Any) -> dict[str, str]:
        match part:
            case {"type": "text", "text": said}:
                return {"type": "text", "text": text("content", said)}
            case {"type": "image_url", "image_url": {"url": source}}:
                return self._picture(_decoded(source))
            case {"type": "input_audio", "input_audio": {"data": source}}:
                return self._sound(_decoded(source))
        raise InputError(_PARTS)

    def input(self, source: object) -> dict[str, str]:
        return self._picture(source) if is_image(source) else self._sound(source)

    def processed(self, tokens: list[int]) -> Mapping[str, Any]:
        """The processor's output, given a prompt with one placeholder for each picture or sound."""
        own = self._processor
        counts = {own.video_token: 0}
        counts |= dict.fromkeys((own.image_token, own.vision_bos_token), len(self.pictures))
        counts |= dict.fromkeys((own.audio_token, own.audio_bos_token), len(self.sounds))
        for name, count in counts.items():
            if tokens.count(own.tokenizer.convert_tokens_to_ids(name)) != count:
                raise InputError(
                    f"The prompt's {name} tokens do not match its pictures and sounds. Put "
                    "pictures and sounds only in the user's messages."
                )
        if not (self.pictures or self.sounds):
            return {"input_ids": torch.tensor([tokens])}
        # The processor takes only text, in which it would read a token's name as that token.
        prompt = own.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        if own.tokenizer.encode(prompt, add_special_tokens=False, verbose=False) != tokens:
            raise InputError(
                "Beside pictures or sounds, the text cannot name a control token of the model, "
                f"such as {own.tokenizer.eos_token}. Take it out."
            )
        try:
            self._check_room()
            inputs: Mapping[str, Any] = own(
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

    def _check_room(self) -> None:
        """Before the processor runs, since its output could otherwise fill the memory."""
        padded = len(self.sounds) * max(map(len, self.sounds), default=0)  # To the longest.
        if padded > 4 * MAX_SECONDS * self.rate:
            raise InputError("There are too many sounds beside one so long. Cut it, or give fewer.")
        own = self._processor.image_processor
        patches = sum(own.get_number_of_image_patches(p.height, p.width, {}) for p in self.pictures)
        if (count := patches // own.merge_size**2) >= self._longest:
            raise ContextLengthError(
                f"The pictures come to {count} tokens, and the prompt must fit in {self._longest} "
                "(`max_model_len`). Give fewer or smaller ones."
            )

    def _picture(self, source: Any) -> dict[str, str]:
        self._check_count()
        self.pictures.append(read_image(source))
        if sum(own.width * own.height for own in self.pictures) > MAX_PIXELS:
            raise InputError(f"The pictures have over {MAX_PIXELS} pixels in all. Shrink them.")
        return {"type": "image"}

    def _sound(self, source: object) -> dict[str, str]:
        self._check_count()
        if is_video(source):
            raise InputError("Video input is not available. Give its frames and its sound apart.")
        room = MAX_SECONDS * self.rate - sum(map(len, self.sounds))
        if self._processor.audio_kwargs.get("truncation", True):  # It would cut it off unsaid.
            room = min(room, self._processor.feature_extractor.n_samples)
        kept, length = [], 0
        with closing(read_audio(source, self.rate)) as blocks:
            for block in blocks:
                if (length := length + len(block)) > room:
                    raise InputError(f"A sound is too long. Cut it to {room // self.rate} seconds.")
                kept.append(block)
        if length < MIN_SECONDS * self.rate:
            raise InputError(f"A sound is too short. Give at least {MIN_SECONDS} seconds.")
        self.sounds.append(np.concatenate(kept))
        return {"type": "audio"}

    def _check_count(self) -> None:
        if len(self.pictures) + len(self.sounds) >= MAX_MEDIA:
            raise InputError(f"Give {MAX_MEDIA} pictures and sounds at most.")


def audio_lengths(inputs: Mapping[str, Any]) -> Any:
    mask = inputs.get("feature_attention_mask")
    return None if mask is None else mask.sum(1)


def embedded(thinker: Any, inputs: Mapping[str, Any]) -> Prompt:
    """What the stock Thinker does with the processor's output, before its language model."""
    ids, config, device = inputs["input_ids"], thinker.config, thinker.device
    is_seen, is_heard = ids[0] == config.image_token_id, ids[0] == config.audio_token_id
    rows, grids = (is_seen | is_heard).nonzero()[:, 0], inputs.get("image_grid_thw")
    x = torch.empty(len(rows), config.text_config.hidden_size, dtype=thinker.dtype, device=device)
    deepstack = positions = None
    if (features := inputs.get("input_features")) is not None:
        mask = inputs["feature_attention_mask"].to(device)
        heard = thinker.get_audio_features(features.to(x), mask, return_dict=True)
        x[is_heard[rows]] = heard.last_hidden_state.to(x)
    if grids is not None:
        pixels = inputs["pixel_values"].to(device)
        seen = thinker.get_image_features(pixels, grids.to(device), return_dict=True)
        x[is_seen[rows]] = torch.cat(seen.pooler_output).to(x)
        if layers := getattr(seen, "deepstack_features", None):
            deepstack = x.new_zeros(len(x), len(layers), x.size(1))
            deepstack[is_seen[rows]] = torch.stack([torch.cat(own) for own in layers], 1).to(x)
        places, _ = thinker.get_rope_index(
            ids, grids, attention_mask=torch.ones_like(ids), audio_seqlens=audio_lengths(inputs)
        )
        positions = places[:, 0]
    return Prompt(
        tokens=ids[0].tolist(),
        embeddings=x,
        rows=rows.tolist(),
        deepstack=deepstack,
        positions=positions,
    )


def _decoded(source: object) -> object:
    """A string may have come from a client, so it is never opened."""
    if isinstance(source, str):
        raise InputError(
            "In `messages`, give a picture or a sound as a Path, bytes, a PIL image or (samples, "
            "rate). A string is not opened."
        )
    return source
