"""Mends chat templates that read a message's content only as a list of parts."""

from typing import Any

_PROBE = "probe question"
_STRINGS_AS_PARTS = (
    "{%- set omni = namespace(messages=[]) -%}"
    "{%- for message in messages -%}"
    "{%- if message.content is string -%}"
    "{%- set message = dict(message, content=[{'type': 'text', 'text': message.content}]) -%}"
    "{%- endif -%}"
    "{%- set omni.messages = omni.messages + [message] -%}"
    "{%- endfor -%}"
    "{%- set messages = omni.messages -%}"
)


def accept_plain_content(tokenizer: Any) -> None:
    """Makes a tokenizer's template write content that is a string, if it would leave that out."""
    template = tokenizer.chat_template
    as_parts = [{"type": "text", "text": _PROBE}]
    if template and not _writes(tokenizer, _PROBE) and _writes(tokenizer, as_parts):
        default = template["default"] if isinstance(template, dict) else template
        tokenizer.chat_template = _STRINGS_AS_PARTS + default


def _writes(tokenizer: Any, content: object) -> bool:
    messages = [{"role": "user", "content": content}]
    try:
        return _PROBE in tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception:  # A template may raise anything.
        return False
