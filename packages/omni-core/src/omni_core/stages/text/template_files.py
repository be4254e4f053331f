"""Gives a model the chat template and the response template that its stage names."""

import json
from pathlib import Path
from typing import Any

from omni_core.api import InputError
from omni_core.config.deploy.resolved import StageConfig
from omni_core.plugin.errors import summarize
from omni_core.stages.text.answers.reader import new_parser

MAX_TEMPLATE_BYTES = 2**22
_PROBE = "probe question"


def read_templates(config: StageConfig) -> dict[str, Any]:
    """Returns the templates that a stage gives, by their names as attributes of a tokenizer."""
    templates: dict[str, Any] = {}
    if source := config.values.get("chat_template"):
        # The model's own response template describes its own chat template's answers.
        templates = {"chat_template": _chat_template(source), "response_template": None}
    if source := config.values.get("response_template"):
        templates["response_template"] = _response_template(source)
    return templates


def _chat_template(source: str) -> str | dict[str, str]:
    if "{%" in source or "{{" in source:
        return _checked(source, "`chat_template`")
    template = _read("chat_template", source)
    if source.lower().endswith(".json"):
        return _templates_in_json(source, _parse_json("chat_template", source, template))
    if template.rstrip().endswith("%}"):
        template = template.rstrip()  # An editor's blank lines would end up in every prompt.
    return _checked(template, f"The chat template {source!r}")


def _templates_in_json(source: str, value: Any) -> str | dict[str, str]:
    """Some models have several templates, of which transformers takes "tool_use" for tools."""
    where = f"The chat template in {source!r}"
    if isinstance(value, str):
        return _checked(value, where)
    named = {}
    for entry in value if isinstance(value, list) else ():
        match entry:
            case {"name": str(name), "template": str(template)}:
                named[name] = template
    if "default" not in named:
        raise InputError(
            f"{source!r} has no default `chat_template`. If the model has a chat_template.jinja, "
            "give that."
        )
    _checked(named["default"], where)
    return named


def _checked(template: str, where: str) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    problem = "it does not write the user's message"
    for content in (_PROBE, [{"type": "text", "text": _PROBE}]):
        try:
            (prompt,), _ = render_jinja_template(
                [[{"role": "user", "content": content}]],
                chat_template=template,
                add_generation_prompt=True,
                bos_token="",
                eos_token="",
            )
        except Exception as error:  # A template may raise anything.
            problem = summarize(error)
        else:
            if _PROBE in prompt:
                return template
    raise InputError(f"{where} cannot be used ({problem}). Give a Jinja chat template.")


def _response_template(source: str) -> Any:
    template = _parse_json("response_template", source, _read("response_template", source))
    try:
        new_parser(template)
    except Exception as error:  # A bad pattern or a part of the wrong type has its own error.
        raise InputError(
            f"{source!r} is not a response template that transformers reads ({error})."
        ) from None
    return template


def _read(key: str, source: str) -> str:
    path = Path(source).expanduser()
    try:
        if not path.is_file():
            raise InputError(f"`{key}` names {source!r:.300}, which is not a file. Check the path.")
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise InputError(f"{source!r} has over {MAX_TEMPLATE_BYTES} bytes. Is it a template?")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Could not read {source!r:.300} ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise InputError(f"{source!r} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_json(key: str, source: str, text: str) -> Any:
    """Returns a JSON file's value, or the template in it if it is like a tokenizer_config.json."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source!r} is not JSON ({error}).") from None
    return value.get(key, value) if isinstance(value, dict) else value
