"""Builds each model's Talker inputs.

A Talker first reads a prompt. At each later step it reads the sum of two embeddings: that of the
codec frame which it has just made, and that of the answer's next token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError, OmniError
from omni_core.families.qwen_omni.code_predictor import CodePredictor
from omni_core.families.qwen_omni.frames import FirstCode, Frame
from omni_core.families.qwen_omni.handoff import AUDIO_LENGTHS, EMBEDDINGS, GRIDS, HIDDEN, IDS
from omni_core.families.qwen_omni.parts import SpeechCheckpoint
from omni_core.families.qwen_omni.token2wav import frames_per_block
from omni_core.stages.text.engine import Prompt

Rows = Mapping[str, Tensor]
"""One chunk of the Thinker's output, as `handoff` describes it."""

_SAMPLING = {"temperature": 0.9, "repetition_penalty": 1.05, "max_tokens": 4096}
_ROLE_ROWS = 3  # <|im_start|>, "assistant" and a newline.
_SPECIAL_CODES = 1024
_NO_TOKEN = -1  # Stands for an input that is only an embedding, which no penalty counts.


class Qwen3Script:
    """Turns the Thinker's output into the inputs of Qwen3-Omni's Talker."""

    # These two are the defaults of transformers' `generate`.
    voice = "ethan"
    sampling = _SAMPLING | {"top_k": 50}
    speaks_last_code = False
    """Whether the code at which the Talker reaches its limit still becomes a frame."""
    block = 1
    """How many frames are sent on together. The vocoder has no use for fewer."""
    text_inputs: tuple[str, ...] = (EMBEDDINGS,)
    """Which of the Thinker's tensors `text` reads."""

    def __init__(self, parts: SpeechCheckpoint, talker: Any, predictor: CodePredictor) -> None:
        self._config = config = parts.config
        self._talker = talker
        self._predictor = predictor
        # Its `get_rope_index` looks for this here, given both a picture and a sound.
        talker.config.audio_config = config.thinker_config.audio_config
        self.voices: Mapping[str, Any] = talker.config.speaker_id
        self.ends = frozenset([talker.config.codec_eos_token_id])
        """The codes that end the speech."""
        self.codes: int = talker.config.text_config.vocab_size - _SPECIAL_CODES
        """How many codes stand for sound. They come first in the vocabulary."""
        markers = [config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id]
        # The text is followed by the row `end`, and then by `pad` for as long as the speech lasts.
        self._begin, self.end, self.pad = self.text({EMBEDDINGS: parts.text_embeddings(markers)})

    def text(self, rows: Rows) -> Tensor:
        """Projects the Thinker's rows into the Talker's space."""
        projected: Tensor = self._talker.text_projection(_to_talker(self._talker, rows[EMBEDDINGS]))
        return projected

    def answer_rows_in_prompt(self, prompt_rows: Rows) -> Tensor:
        """Returns the projected rows of as much of the answer as the prompt already holds."""
        start = self._assistant_turn(prompt_rows[IDS]) + _ROLE_ROWS
        return self.text({EMBEDDINGS: prompt_rows[EMBEDDINGS][start:]})

    def prompt(self, prompt_rows: Rows, first_row: Tensor, voice: str) -> Prompt:
        """Returns the Talker's prompt: the user's turns, and the start of the assistant's.

        `first_row` is the projection of the answer's first token.
        """
        talker = self._talker
        ids = prompt_rows[IDS]
        is_user = self._is_in_user_turn(ids)
        is_media = _is_media(self._config, ids)
        text = self.text(prompt_rows)
        media_states = _to_talker(talker, prompt_rows[HIDDEN][is_media])
        text[is_media] = talker.hidden_projection(media_states)
        role = text[self._assistant_turn(ids) :][:_ROLE_ROWS]
        opening = self._opening(first_row, voice)
        padding = torch.full([len(role) + len(opening)], self._config.tts_pad_token_id)
        shapes = self._media_shapes(prompt_rows, is_user)
        positions = _rope_positions(talker, torch.cat([ids[is_user], padding]), shapes)
        return Prompt(
            tokens=[_NO_TOKEN] * positions.shape[1],
            embeddings=torch.cat([text[is_user], role, opening]),
            positions=positions,
            wants_hidden=True,
            is_fed=True,
        )

    def frames(self, first_codes: Sequence[FirstCode]) -> Sequence[Frame | OmniError]:
        """Returns the frame that each code begins, or why there is none."""
        return self._predictor(first_codes)

    def timbre(self, voice: str) -> Rows:
        """Returns what the vocoder needs to know of the speaker, which here is nothing."""
        return {}

    def _opening(self, first_row: Tensor, voice: str) -> Tensor:
        """Returns the rows that choose the voice and start the speech."""
        config = self._talker.config
        codes = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        codes += [self.voices[voice], config.codec_pad_id, config.codec_bos_id]
        text = [self.pad, self.pad, self.pad, self.pad, self._begin, first_row]
        return torch.stack(text) + _embed_codes(self._talker, codes)

    def _media_shapes(self, prompt_rows: Rows, is_user: Tensor) -> Rows:
        """Returns the shapes of the pictures and sounds in the user's turns. No others are read."""
        ids = prompt_rows[IDS]
        config = self._talker.config
        shapes = {}
        for key, token in ((GRIDS, config.image_token_id), (AUDIO_LENGTHS, config.audio_token_id)):
            if key in prompt_rows:
                starts_an_item = (ids == token) & (ids.roll(1) != token)
                shapes[key] = prompt_rows[key][is_user[starts_an_item]]
        return shapes

    def _is_in_user_turn(self, ids: Tensor) -> Tensor:
        marked = torch.where(ids == self._config.im_start_token_id, torch.arange(len(ids)), 0)
        turn_starts = marked.cummax(0).values
        roles = ids[(turn_starts + 1).clamp_max(len(ids) - 1)]
        is_user: Tensor = roles == self._config.user_token_id
        return is_user

    def _assistant_turn(self, ids: Tensor) -> int:
        """Returns where the assistant's last turn starts."""
        config = self._config
        starts = (ids[:-1] == config.im_start_token_id) & (ids[1:] == config.assistant_token_id)
        if not starts.any():
            raise InputError("Speech needs the assistant's turn. Leave `add_generation_prompt` on.")
        return int(starts.nonzero()[-1])


class Qwen25Script:
    """Does the same for Qwen2.5-Omni's Talker. `Qwen3Script` describes the attributes."""

    voice = "Chelsie"
    sampling = _SAMPLING | {"top_k": 40, "top_p": 0.8}
    speaks_last_code = True
    text_inputs = (EMBEDDINGS, HIDDEN)

    def __init__(self, parts: SpeechCheckpoint, talker: Any) -> None:
        self._config = parts.config
        self._talker = talker
        self.voices: Mapping[str, Any] = parts.speakers()
        self.ends = frozenset([talker.codec_pad_token, talker.codec_eos_token])
        flow_config = parts.config.token2wav_config.dit_config
        self.codes: int = flow_config.num_embeds + 1
        self.block = frames_per_block(flow_config)
        self._project = talker.thinker_to_talker_proj
        markers = [talker.text_eos_token, talker.text_pad_token]
        markers += [int(speaker["bos_token"]) for speaker in self.voices.values()]
        marker_rows = self._project(_to_talker(talker, parts.text_embeddings(markers)))
        self.end, self.pad, *begins = marker_rows
        self._begin_by_voice = dict(zip(self.voices, begins, strict=True))
        # transformers projects the sum of a code and its text. Projecting the codes beforehand
        # saves a matrix product for each frame.
        self._projected_codes = talker.get_input_embeddings().weight @ self._project.weight.T

    def text(self, rows: Rows) -> Tensor:
        """Projects the Thinker's rows into the Talker's space."""
        projected: Tensor = self._project(_to_talker(self._talker, rows[HIDDEN] + rows[EMBEDDINGS]))
        return projected

    def answer_rows_in_prompt(self, prompt_rows: Rows) -> Tensor:
        """Returns no rows, since this Talker takes none of the prompt as part of the answer."""
        return prompt_rows[HIDDEN][:0]

    def prompt(self, prompt_rows: Rows, first_row: Tensor, voice: str) -> Prompt:
        """Returns the Talker's prompt: all of the Thinker's, and the start of the answer."""
        talker = self._talker
        ids = prompt_rows[IDS]
        is_media = _is_media(self._config, ids)
        text_only = prompt_rows[EMBEDDINGS].masked_fill(is_media[:, None], 0)
        codes = [talker.codec_pad_token, talker.codec_bos_token]
        opening = (
            torch.stack([self._begin_by_voice[voice], first_row]) + self._projected_codes[codes]
        )
        padding = torch.full([len(codes)], talker.text_pad_token)
        return Prompt(
            tokens=[talker.codec_mask_token] * len(ids) + codes,
            embeddings=torch.cat([self.text({**prompt_rows, EMBEDDINGS: text_only}), opening]),
            positions=_rope_positions(talker, torch.cat([ids, padding]), prompt_rows),
            is_fed=True,
        )

    def frames(self, first_codes: Sequence[FirstCode]) -> Sequence[Frame | OmniError]:
        """Returns a frame for each code, since this model's frames have only one."""
        return [Frame([first.code], self._projected_codes[first.code]) for first in first_codes]

    def timbre(self, voice: str) -> Rows:
        """Returns the speaker's embedding and reference spectrogram, which the vocoder needs."""
        return {key: self.voices[voice][key].float() for key in ("cond", "ref_mel")}


def _to_talker(talker: Any, tensor: Tensor) -> Tensor:
    """Returns the tensor on the Talker's device, in its dtype."""
    return tensor.to(talker.codec_head.weight)


def _embed_codes(talker: Any, codes: list[int]) -> Tensor:
    rows: Tensor = talker.get_input_embeddings().weight[codes]
    return rows


def _is_media(config: Any, ids: Tensor) -> Tensor:
    placeholders = [config.thinker_config.audio_token_id, config.thinker_config.image_token_id]
    return torch.isin(ids, torch.tensor(placeholders))


def _rope_positions(talker: Any, ids: Tensor, shapes: Rows) -> Tensor:
    positions: Tensor = talker.get_rope_index(
        ids[None],
        image_grid_thw=shapes.get(GRIDS),
        attention_mask=torch.ones_like(ids[None]),
        audio_seqlens=shapes.get(AUDIO_LENGTHS),
    )[0]
    return positions[:, 0]
