"""`omni generate` keeps reasoning off stdout, and prints each tool call as a line of JSON."""

import json

import pytest

from support import tool_models
from support.command import generate

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
LINE = r'{"name": "weather", "arguments": "{\"city\": \"Köln\"}"}'


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """Its engine is a stand-in, which writes what the prompt's script says."""
    return tool_models.scripted_chat(tmp_path_factory.mktemp("parrot"))


@pytest.mark.parametrize(
    ("answer", "count", "expected"),
    [
        (f"{CALL}\n{CALL}", 1, f"{LINE}\n{LINE}\n"),
        (f"Wait.\n{CALL}", 1, f"Wait.\n{LINE}\n"),
        (f"Wait.\n{CALL}", 2, f"Wait.\n{LINE}\n\nWait.\n{LINE}\n"),
    ],
    ids=["calls alone", "words first", "two samples"],
)
def test_reasoning_and_calls(parrot, deploy_file, tmp_path, capsys, answer, count, expected):
    (tmp_path / "site/scripted-1.0.dist-info/entry_points.txt").write_text(tool_models.ENTRY_POINTS)
    prompt = tool_models.script(f"<think>\nIt may rain.\n</think>\n\n{answer}")
    tools = f"tools={json.dumps(TOOLS)}"
    assert generate(parrot, "--prompt", prompt, "--option", tools, "-n", count) == 0
    printed = capsys.readouterr()
    assert printed.out == expected
    assert printed.err.count("It may rain.\n") == count
