"""Turns a chat into tokens, at a cost that the model's context bounds, whatever the chat's size."""

import copy
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from omni_core.plugin.errors import ContextLengthError

_PIECE = 2**15
"""About this many characters are tokenised at a time. Each takes over 100 bytes meanwhile."""
_LONGEST_PIECE = 2**18
_INVISIBLE = bytes([*range(33), 127])


class Template:
    """Applies a chat template so that only the template writes the model's control tokens.

    Any number of threads may use it at once.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.controls = {token.content: number for number, token in added if token.special}
        """The control tokens, by name."""
        self._any_control = _any_of(self.controls)
        # Text is split at these before anything else, so a cut in front of one changes no token.
        self._boundary = _any_of(
            token.content
            for _, token in added
            if token.special and not (token.lstrip or token.single_word or token.normalized)
        )
        self._longest_token = max(map(len, tokenizer.get_vocab()))

    def tokens(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], max_model_len: int
    ) -> list[int]:
        """A control token's name in a message is spelt out, as any other text."""
        messages = self._with_everything_shown(messages)
        # The limit is on the rendered text, since a template may leave out old reasoning.
        ids = self._encoded_within(self._rendered(messages, variables), max_model_len)
        mark = secrets.token_hex(16)
        if (marked := self._marked(messages, mark)) == messages:
            return ids
        ids = []
        for place, piece in enumerate(self._any_control.split(self._rendered(marked, variables))):
            if place % 2:
                ids.append(self.controls[piece])
            else:
                ids += _encoded(self._speller, piece.replace(mark, ""), split_special_tokens=True)
            check_room(len(ids), max_model_len, is_whole=False)
        return ids

    def _rendered(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        arguments = {"add_generation_prompt": True, **variables, "tokenize": False}
        text: str = self._tokenizer.apply_chat_template(messages, **arguments)
        return text

    def _encoded_within(self, text: str, max_model_len: int) -> list[int]:
        """Refuses a text that cannot fit as soon as that is certain."""
        # A tokenizer may merge or drop spaces and other scripts, but it keeps visible ASCII.
        visible = len(text.encode("ascii", "ignore").translate(None, _INVISIBLE))
        check_room(visible // self._longest_token, max_model_len, is_whole=False)
        ids: list[int] = []
        for piece in self._pieces(text):
            check_room(len(ids), max_model_len, is_whole=False)
            if len(piece) > _LONGEST_PIECE:
                self._check_estimate(piece, max_model_len)
            ids += _encoded(self._tokenizer, piece)
        check_room(len(ids), max_model_len)
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        while boundary := self._boundary.search(text, start + _PIECE):
            yield text[start : boundary.start()]
            start = boundary.start()
        yield text[start:]

    def _check_estimate(self, text: str, max_model_len: int) -> None:
        """For text with no safe place to cut. Cuts add a few tokens, so only half are counted."""
        count = 0
        for start in range(0, len(text), _PIECE):
            count += len(_encoded(self._tokenizer, text[start : start + _PIECE]))
            check_room(count // 2, max_model_len, is_whole=False)

    @cached_property
    def _speller(self) -> Any:
        """Spelling names out is a mode of the whole tokenizer, so it needs one of its own."""
        speller = copy.deepcopy(self._tokenizer)
        _encoded(speller, "a", split_special_tokens=True)  # Sets the mode before threads share it.
        return speller

    def _marked(self, value: Any, mark: str) -> Any:
        """With the mark inside each control token's name."""
        if isinstance(value, str):
            return self._any_control.sub(lambda name: name[0][0] + mark + name[0][1:], value)
        if isinstance(value, Mapping):
            return {key: self._marked(item, mark) for key, item in value.items()}
        return [self._marked(item, mark) for item in value] if isinstance(value, list) else value

    def _with_everything_shown(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Writes into the messages' text what the template would otherwise leave out."""
        speakers = {(m["role"], m["name"]) for m in messages if isinstance(m.get("name"), str)}
        speakers_by_role = Counter(role for role, _ in speakers)
        shared_roles = {role for role, count in speakers_by_role.items() if count > 1}
        if shared_roles and self._drops_names:
            messages = [
                _prefixed(message, f"{message['name']}: ")
                if message["role"] in shared_roles and message.get("name")
                else message
                for message in messages
            ]
        if any(message["role"] == "system" for message in messages) and self._drops_system:
            messages = _with_system_as_user(messages)
        return messages

    @cached_property
    def _drops_names(self) -> bool:
        return self._drops([{"role": "user", "name": "PROBE", "content": "Hi"}])

    @cached_property
    def _drops_system(self) -> bool:
        system = {"role": "system", "content": "PROBE"}
        return self._drops([system, {"role": "user", "content": "Hi"}])

    def _drops(self, messages: list[dict[str, Any]]) -> bool:
        try:
            return "PROBE" not in self._rendered(messages, {})
        except Exception:  # It refuses them, and will tell the client so.
            return False


def check_room(count: int, max_model_len: int, is_whole: bool = True) -> None:
    """Refuses a prompt of `count` tokens, or of at least so many, that leaves no room to answer."""
    if count >= max_model_len:
        raise ContextLengthError(
            f"The prompt has {'' if is_whole else 'at least '}{count} tokens, and it must leave "
            f"room for an answer within {max_model_len} (`max_model_len`). Shorten it."
        )


def _prefixed(message: dict[str, Any], prefix: str) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return {**message, "content": prefix + content}
    return {**message, "content": [{"type": "text", "text": prefix}, *content]}


def _with_system_as_user(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """System messages open the user's next turn, or are a turn themselves if none follows them."""
    folded: list[dict[str, Any]] = []
    instructions: list[str] = []
    for message in messages:
        if message["role"] == "system" and isinstance(message["content"], str):
            instructions.append(message["content"])
        elif instructions and message["role"] == "user":
            folded.append(_prefixed(message, "\n\n".join([*instructions, ""])))
            instructions = []
        else:
            folded.append(message)
    if instructions:
        folded.append({"role": "user", "content": "\n\n".join(instructions)})
    return folded


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _encoded(tokenizer: Any, text: str, **options: bool) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))
