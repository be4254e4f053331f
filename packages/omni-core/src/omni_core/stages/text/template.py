"""Turns a chat into tokens, at a cost that the model's context bounds, whatever the chat's size."""

import copy
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from omni_core.plugin.errors import ContextLengthError

_PIECE_CHARACTERS = 2**15
"""About this many characters are tokenised at a time. Each takes over 100 bytes meanwhile."""
_MAX_UNCUT_CHARACTERS = 2**18
"""A longer piece, which had no safe place to cut, is estimated before it is tokenised."""
_INVISIBLE_ASCII = bytes([*range(33), 127])
_STAND_IN = f"<{secrets.token_hex(16)}>"
"""A token that no message can name, to stand where a control token does."""


class ChatTemplate:
    """Applies a chat template so that only the template writes the model's control tokens.

    Any number of threads may use it at once.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.controls = {token.content: token_id for token_id, token in added if token.special}
        """The ids of the control tokens, by name."""
        # Tags such as <tool_response> are often tokens of their own without being control tokens.
        template = str(tokenizer.chat_template)
        self._tags = {
            token.content: token_id
            for token_id, token in added
            if not token.special and token.content.startswith("<") and token.content in template
        }
        self._any_control = _pattern_for_any(self.controls)
        self._markup = self.controls | self._tags
        self._any_markup = _pattern_for_any(self._markup)
        self._strips_before = {token.content for _, token in added if token.lstrip}
        self._strips_after = {token.content for _, token in added if token.rstrip}
        # Text is split at these before anything else, so a cut in front of one changes no token.
        self._safe_cut = _pattern_for_any(
            token.content
            for _, token in added
            if token.special and not (token.lstrip or token.single_word or token.normalized)
        )
        self._longest_token = max(map(len, tokenizer.get_vocab()))

    def tokens(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any], max_model_len: int
    ) -> list[int]:
        """Returns a chat's tokens, or refuses a chat that leaves no room for an answer.

        A control token's name in a message or a variable is spelt out, as any other text would be.
        So is a tag of the template's, except in the text of the system and of the assistant.
        """
        messages = self._inline_what_template_drops(messages)
        # The limit is on the rendered text, since a template may leave out old reasoning.
        ids = self._encode_within(self._render(messages, variables), max_model_len)
        # A random mark inside the messages' control names tells them from the template's own.
        mark = secrets.token_hex(16)
        marked = [self._mark_message(message, mark) for message in messages]
        marked_variables = _break_names(variables, self._any_markup, mark)
        if marked == messages and marked_variables == variables:
            return ids
        return self._encode_marked(self._render(marked, marked_variables), mark, max_model_len)

    def try_render(
        self, messages: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str | None:
        """Returns a chat as text, or None if there is no template or it refuses this chat."""
        try:
            return self._render(messages, variables)
        except Exception:  # A template may raise anything.
            return None

    def _mark_message(self, message: dict[str, Any], mark: str) -> dict[str, Any]:
        marked: dict[str, Any] = _break_names(message, self._any_markup, mark)
        if message["role"] in ("system", "assistant"):
            # These may teach the tags, or hold earlier reasoning that the template must find.
            marked["content"] = _break_names(message["content"], self._any_control, mark)
        return marked

    def _encode_marked(self, text: str, mark: str, max_model_len: int) -> list[int]:
        """Encodes intact names as control tokens, and those that the mark has broken as text."""
        ids = []
        # Splitting gives text at the even places, and control tokens' names at the odd ones.
        pieces = self._any_markup.split(text)
        for place, piece in enumerate(pieces):
            if place % 2:
                ids.append(self._markup[piece])
                continue
            if place > 0 and pieces[place - 1] in self._strips_after:
                piece = piece.lstrip()
            if place + 1 < len(pieces) and pieces[place + 1] in self._strips_before:
                piece = piece.rstrip()
            ids += self._encode_literally(piece.replace(mark, ""), is_first=place == 0)
            check_room(len(ids), max_model_len, is_whole=False)
        return ids

    def _encode_literally(self, text: str, is_first: bool) -> list[int]:
        if is_first:
            return _encode(self._literal_tokenizer, text, split_special_tokens=True)
        # SentencePiece puts a space before the start of a text, but not after a control token.
        return _encode(self._literal_tokenizer, _STAND_IN + text, split_special_tokens=True)[1:]

    def _render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        arguments = {"add_generation_prompt": True, **variables, "tokenize": False}
        text: str = self._tokenizer.apply_chat_template(messages, **arguments)
        return text

    def _encode_within(self, text: str, max_model_len: int) -> list[int]:
        """Encodes a text piece by piece, and refuses it as soon as it is certain not to fit."""
        # A tokenizer may merge or drop spaces and other scripts, but it keeps visible ASCII.
        visible = len(text.encode("ascii", "ignore").translate(None, _INVISIBLE_ASCII))
        check_room(visible // self._longest_token, max_model_len, is_whole=False)
        ids: list[int] = []
        for piece in self._pieces(text):
            check_room(len(ids), max_model_len, is_whole=False)
            if len(piece) > _MAX_UNCUT_CHARACTERS:
                self._check_estimate(piece, max_model_len)
            ids += _encode(self._tokenizer, piece)
        check_room(len(ids), max_model_len)
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        while cut := self._safe_cut.search(text, start + _PIECE_CHARACTERS):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def _check_estimate(self, text: str, max_model_len: int) -> None:
        """Refuses a text that has no safe place to cut, if it is far too long.

        Cutting it anywhere adds a few tokens, so only half of them are counted.
        """
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count += len(_encode(self._tokenizer, text[start : start + _PIECE_CHARACTERS]))
            check_room(count // 2, max_model_len, is_whole=False)

    @cached_property
    def _literal_tokenizer(self) -> Any:
        """Returns a copy that reads control names as text, which is a mode of a whole tokenizer."""
        from tokenizers import AddedToken

        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_tokens([AddedToken(_STAND_IN, normalized=False)])
        tokenizer.add_tokens(list(self._tags), special_tokens=True)
        _encode(tokenizer, "a", split_special_tokens=True)  # Sets the mode before threads share it.
        return tokenizer

    def _inline_what_template_drops(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Writes into the messages' text what the template would otherwise leave out."""
        shared_roles = _roles_with_several_speakers(messages)
        if shared_roles and self._drops_names:
            messages = [_with_speaker_name(message, shared_roles) for message in messages]
        if any(message["role"] == "system" for message in messages) and self._drops_system:
            messages = _with_system_as_user(messages)
        return messages

    @cached_property
    def _drops_names(self) -> bool:
        text = self.try_render([{"role": "user", "name": "PROBE", "content": "Hi"}], {})
        return text is not None and "PROBE" not in text  # One that refuses will tell the client so.

    @cached_property
    def _drops_system(self) -> bool:
        system = {"role": "system", "content": "PROBE"}
        text = self.try_render([system, {"role": "user", "content": "Hi"}], {})
        return "PROBE" not in (text or "")  # Some templates refuse the role outright.


def check_room(count: int, max_model_len: int, is_whole: bool = True) -> None:
    """Refuses a prompt of `count` tokens, or of at least so many, that leaves no room to answer."""
    if count >= max_model_len:
        raise ContextLengthError(
            f"The prompt has {'' if is_whole else 'at least '}{count} tokens, and it must leave "
            f"room for an answer within {max_model_len} (`max_model_len`). Shorten it."
        )


def _break_names(value: Any, names: re.Pattern[str], mark: str) -> Any:
    """Returns the value with the mark after the first character of each of these names."""
    if isinstance(value, str):
        return names.sub(lambda name: name[0][0] + mark + name[0][1:], value)
    if isinstance(value, Mapping):
        return {
            _break_names(key, names, mark): _break_names(item, names, mark)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_break_names(item, names, mark) for item in value]
    return value


def _roles_with_several_speakers(messages: list[dict[str, Any]]) -> set[str]:
    names_by_role = defaultdict(set)
    for message in messages:
        if isinstance(message.get("name"), str) and message["role"] != "tool":
            names_by_role[message["role"]].add(message["name"])
    return {role for role, names in names_by_role.items() if len(names) > 1}


def _with_speaker_name(message: dict[str, Any], roles: set[str]) -> dict[str, Any]:
    if message["role"] in roles and message.get("name"):
        return _prefixed(message, f"{message['name']}: ")
    return message


def _prefixed(message: dict[str, Any], prefix: str) -> dict[str, Any]:
    content = message["content"]
    if isinstance(content, str):
        return {**message, "content": prefix + content}
    return {**message, "content": [{"type": "text", "text": prefix}, *content]}


def _with_system_as_user(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Moves system messages into the user's next turn, or into a turn of their own at the end."""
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


def _pattern_for_any(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"  # That matches nothing.
    return re.compile(f"({alternatives})")


def _encode(tokenizer: Any, text: str, **options: bool) -> list[int]:
    return list(tokenizer.encode(text, add_special_tokens=False, verbose=False, **options))
