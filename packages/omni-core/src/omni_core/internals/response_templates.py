"""Reads the response templates that transformers' own server keeps for models that ship none."""

from typing import Any


def known_call_fields() -> list[dict[str, Any]]:
    """Returns the `tool_calls` field of each. The caller must test whether one fits its model."""
    from transformers.cli.serving import utils

    templates = getattr(utils, "_RESPONSE_TEMPLATE_FALLBACKS", {}).values()
    fields = [template["fields"].get("tool_calls") for template in templates]
    return [field for field in fields if field]
