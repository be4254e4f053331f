"""What each model's Talker reads: its prompt, and then each codec frame plus a row of text."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from omni_core.api import InputError
from omni_core.families.qwen_omni.code_predictor import CodePredictor
from omni_core.families.qwen_omni.handoff import AUDIO_LENGTHS, EMBEDDINGS, GRIDS, HIDDEN, IDS
from omni_core.families.qwen_omni.parts import Parts
from omni_core.families.qwen_omni.token2wav import block_of
from omni_core.stages.text.engine import Prompt, Tokens
from omni_core.stages.text.sampler import Sampler

Rows = Mapping[str, Tensor]

_SAMPLING = {"temperature": 0.9, "repetition_penalty": 1.05, "max_tokens": 4096}
_ROLE_ROWS = 3  # <|im_start|>, "assistant" and a newline.
_SPECIAL_CODES = 1024


class Qwen3Script:
    voice, sampling = "ethan", _SAMPLING | {"top_k": 50}
    """The defaults of transformers' `generate`."""
    speaks_last_code = False
    block = 1
    """How many frames go on together. The vocoder has no use for fewer."""

    def __init__(self, parts: Parts, talker: Any, predictor: CodePredictor) -> None:
        self._config = config = parts.config
        self._talker, self._predictor, own = talker, predictor, talker.config
        # Its `get_rope_index` looks for this here, given both a picture and a sound.
        own.audio_config = config.thinker_config.audio_config
        self.voices: Mapping[str, Any] = own.speaker_id
        self.ends = frozenset([own.codec_eos_token_id])
        self.codes: int = own.text_config.vocab_size - _SPECIAL_CODES
        marks = [config.tts_bos_token_id, config.tts_eos_token_id, config.tts_pad_token_id]
        self._begin, self.end, self.pad = self.text({EMBEDDINGS: parts.text_embeddings(marks)})

    def text(self, rows: Rows) -> Tensor:
        projected: Tensor = self._talker.text_projection(_for(self._talker, rows[EMBEDDINGS]))
        return projected

    def begun(self, heard: Rows) -> Tensor:
        """The rows of the answer that the prompt already holds."""
        return self.text({EMBEDDINGS: heard[EMBEDDINGS][self._turn(heard[IDS]) + _ROLE_ROWS :]})

    def prompt(self, heard: Rows, first: Tensor, voice: str) -> Prompt:
        """The user's turns, and the start of the assistant's."""
        talker, config, own, ids = self._talker, self._config, self._talker.config, heard[IDS]
        starts = torch.where(ids == config.im_start_token_id, torch.arange(len(ids)), 0)
        roles = ids[(starts.cummax(0).values + 1).clamp_max(len(ids) - 1)]
        is_users, media = roles == config.user_token_id, _is_media(config, ids)
        text = self.text(heard)
        text[media] = talker.hidden_projection(_for(talker, heard[HIDDEN][media]))
        codes = [own.codec_nothink_id, own.codec_think_bos_id, own.codec_think_eos_id]
        codes += [self.voices[voice], own.codec_pad_id, own.codec_bos_id]
        opening = torch.stack([*[self.pad] * 4, self._begin, first]) + _embed(talker, codes)
        role = text[self._turn(ids) :][:_ROLE_ROWS]
        padding = torch.full([len(role) + len(codes)], config.tts_pad_token_id)
        shapes = {}
        for key, token in ((GRIDS, own.image_token_id), (AUDIO_LENGTHS, own.audio_token_id)):
            if key in heard:  # Those of other turns are not read.
                shapes[key] = heard[key][is_users[(ids == token) & (ids.roll(1) != token)]]
        positions = _positions(talker, torch.cat([ids[is_users], padding]), shapes)
        return Prompt(
            tokens=[-1] * positions.shape[1],
            embeddings=torch.cat([text[is_users], role, opening]),
            positions=positions,
            wants_hidden=True,
            is_fed=True,
        )

    def frame(self, delivery: Tokens, sampler: Sampler) -> tuple[list[int], Tensor]:
        """The frame's codes, and their embedding."""
        assert delivery.hidden is not None
        first = _embed(self._talker, list(delivery.ids))[0]
        others, embedding = self._predictor(delivery.hidden[-1], first, sampler)
        return [*delivery.ids, *others], embedding

    def timbre(self, voice: str) -> Rows:
        """What the vocoder needs to know of the speaker."""
        return {}

    def _turn(self, ids: Tensor) -> int:
        config = self._config
        found = (ids[:-1] == config.im_start_token_id) & (ids[1:] == config.assistant_token_id)
        if not found.any():
            raise InputError("Speech needs the assistant's turn. Leave `add_generation_prompt` on.")
        return int(found.nonzero()[-1])


class Qwen25Script:
    voice, sampling = "Chelsie", _SAMPLING | {"top_k": 40, "top_p": 0.8}
    speaks_last_code = True

    def __init__(self, parts: Parts, talker: Any) -> None:
        self._config, self._talker = parts.config, talker
        self.voices: Mapping[str, Any] = parts.speakers()
        self.ends = frozenset([talker.codec_pad_token, talker.codec_eos_token])
        flow = parts.config.token2wav_config.dit_config
        self.codes: int = flow.num_embeds + 1
        self.block = block_of(flow)
        marks = [talker.text_eos_token, talker.text_pad_token]
        marks += [int(speaker["bos_token"]) for speaker in self.voices.values()]
        self._project = project = talker.thinker_to_talker_proj
        self.end, self.pad, *begins = project(_for(talker, parts.text_embeddings(marks)))
        # transformers projects the sum of a code and its text. Apart, a frame needs no product.
        self._table = talker.get_input_embeddings().weight @ project.weight.T
        self._begins = dict(zip(self.voices, begins, strict=True))

    def text(self, rows: Rows) -> Tensor:
        projected: Tensor = self._project(_for(self._talker, rows[HIDDEN] + rows[EMBEDDINGS]))
        return projected

    def begun(self, heard: Rows) -> Tensor:
        return heard[HIDDEN][:0]

    def prompt(self, heard: Rows, first: Tensor, voice: str) -> Prompt:
        talker, ids = self._talker, heard[IDS]
        words = heard[EMBEDDINGS].masked_fill(_is_media(self._config, ids)[:, None], 0)
        codes = [talker.codec_pad_token, talker.codec_bos_token]
        opening = torch.stack([self._begins[voice], first]) + self._table[codes]
        padding = torch.full([len(codes)], talker.text_pad_token)
        return Prompt(
            tokens=[talker.codec_mask_token] * len(ids) + codes,
            embeddings=torch.cat([self.text({**heard, EMBEDDINGS: words}), opening]),
            positions=_positions(talker, torch.cat([ids, padding]), heard),
            is_fed=True,
        )

    def frame(self, delivery: Tokens, sampler: Sampler) -> tuple[list[int], Tensor]:
        return list(delivery.ids), self._table[delivery.ids[0]]

    def timbre(self, voice: str) -> Rows:
        return {key: self.voices[voice][key].float() for key in ("cond", "ref_mel")}


def _for(talker: Any, x: Tensor) -> Tensor:
    return x.to(talker.codec_head.weight)


def _embed(talker: Any, codes: list[int]) -> Tensor:
    rows: Tensor = talker.get_input_embeddings().weight[codes]
    return rows


def _is_media(config: Any, ids: Tensor) -> Tensor:
    own = config.thinker_config
    return torch.isin(ids, torch.tensor([own.audio_token_id, own.image_token_id]))


def _positions(talker: Any, ids: Tensor, shapes: Rows) -> Tensor:
    positions: Tensor = talker.get_rope_index(
        ids[None],
        image_grid_thw=shapes.get(GRIDS),
        attention_mask=torch.ones_like(ids[None]),
        audio_seqlens=shapes.get(AUDIO_LENGTHS),
    )[0]
    return positions[:, 0]
