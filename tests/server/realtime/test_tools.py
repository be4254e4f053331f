"""Tool calls in live voice, through the SDK.

The server, its text stage and Qwen3's template are real. Stand-ins choose the tokens, and speak.
"""

import json

import pytest

from support import tool_models
from support.live import call_item, calling, output_item
from support.server import serving
from support.tool_models import script

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "name": "weather", "description": "The weather.", "parameters": CITY},
    {"type": "function", "name": "time"},
]
BYTES_PER_WORD = 4800


def written_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


PARIS, TIME = written_call("weather", city="Paris"), written_call("time")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    [chat] = json.loads(tool_models.scripted_chat(folder).read_text())["stages"]
    mouth = {"stage_id": 1, "kind": "mouth", "engine_extras": {"folder": str(folder)}}
    (file := folder / "talker.yaml").write_text(json.dumps({"stages": [chat, mouth]}))
    stages = "[omni.stages]\nmouth = support.live_stages:StandInMouth\n"
    entry_points = tool_models.ENTRY_POINTS.replace("[omni.stages]\n", stages)
    with serving("--deploy", file, entry_points=entry_points) as server:
        yield server


@pytest.fixture
def call(server):
    with calling(server) as call:
        update(call, tools=TOOLS)
        yield call


def update(call, **session):
    call.sdk.session.update(session={"type": "realtime", **session})
    return call.until("session.updated")["session"]


def summary(response):
    return [
        item.get("name") or item["content"][0]["transcript"].strip() for item in response["output"]
    ]


def test_parallel_calls_are_streamed_and_neither_they_nor_reasoning_are_spoken(call):
    first = f"<think>\nI will need both.\n</think>\n\nOne moment.\n{PARIS}\n{TIME}"
    response = call.answer(script(first, "It is sunny."))
    assert (response["status"], summary(response)) == (
        "completed",
        ["One moment.", "weather", "time"],
    )
    pieces = [word for event in call.of("transcript.delta") for word in event["delta"].split()]
    assert (pieces, len(call.sound())) == (["One", "moment", "."], 3 * BYTES_PER_WORD)
    assert "need both" not in json.dumps(call.events)
    calls = response["output"][1:]
    assert [json.loads(item["arguments"]) for item in calls] == [{"city": "Paris"}, {}]
    for index, item in enumerate(calls, 1):
        *deltas, done = [event for event in call.events if event.get("item_id") == item["id"]]
        assert "".join(event["delta"] for event in deltas) == done["arguments"] == item["arguments"]
        assert (done["output_index"], done["call_id"]) == (index, item["call_id"])
        assert item["status"] == "completed"
        call.sdk.conversation.item.create(item=output_item(item["call_id"], "sunny"))
    call.sdk.response.create()
    assert summary(call.until("response.done")["response"]) == ["It is sunny."]


@pytest.mark.parametrize(
    ("choice", "answer", "expected"),
    [
        ("auto", PARIS, ["weather"]),
        ("auto", "Hello.", ["Hello."]),
        ("none", "Hello.", ["Hello."]),
        ("required", TIME, ["time"]),
        ("required", "Hello.", None),
        ({"type": "function", "name": "weather"}, PARIS, ["weather"]),
        ({"type": "function", "name": "weather"}, TIME, None),
    ],
)
def test_each_tool_choice_binds_the_model(call, choice, answer, expected):
    """The stand-in fails where its script breaks the grammar."""
    assert update(call, tool_choice=choice)["tool_choice"] == choice
    response = call.answer(script(answer))
    if expected:
        assert summary(response) == expected
        assert bool(call.sound()) == (answer == "Hello.")
    else:
        assert "grammar" in response["status_details"]["error"]["message"]


def test_a_response_overrides_the_tools_for_itself_only(call):
    update(call, tools=[], tool_choice="required", tracing="auto", parallel_tool_calls=False)
    assert "tools" in call.answer("Hello")["status_details"]["error"]["message"]
    both = script(f"{PARIS}\n{TIME}")
    assert summary(call.answer(both, tools=TOOLS, parallel_tool_calls=True)) == ["weather", "time"]
    assert call.answer(both, tools=TOOLS)["status"] == "failed"
    session = update(call)
    assert (session["tools"], session["tracing"]) == ([], None)


def test_the_stage_checks_tools_and_reasoning_and_a_refusal_changes_nothing(call):
    for session, complaint in [
        ({"tool_choice": {"type": "function", "name": "absent"}}, "absent"),
        ({"tools": TOOLS * 2}, "weather"),
        ({"reasoning": {"effort": "frantic"}}, "frantic"),
    ]:
        call.sdk.session.update(session={"type": "realtime", "instructions": "New.", **session})
        assert complaint in call.until("error")["error"]["message"]
    session = update(call)
    assert (session["instructions"], len(session["tools"])) == ("", 2)


def test_calls_past_the_stages_limits_do_not_fail_later_responses(call):
    call.sdk.conversation.item.create(item=call_item("deep", '{"a":' * 98 + "1" + "}" * 98))
    call.sdk.conversation.item.create(item=output_item("deep", "?"))
    assert "levels" in call.until("error")["error"]["message"]
    assert "not in the conversation" in call.until("error")["error"]["message"]
    wide = json.dumps({"a": "😀" * 90_000}, ensure_ascii=False)  # Three have over a million bytes.
    for item in [*(call_item(each, wide) for each in "abc"), *map(output_item, "abc", "ABC")]:
        call.sdk.conversation.item.create(item=item)
    assert summary(call.answer(script("Hello."))) == ["Hello."]


def test_a_call_that_is_cut_short_is_incomplete_and_the_session_goes_on(call):
    long_call = written_call("weather", city="far " * 100)
    response = call.answer(script(long_call), max_output_tokens=40)
    assert response["status"] == "incomplete"
    assert all(item["status"] == "incomplete" for item in response["output"])
    for item in response["output"]:
        call.sdk.conversation.item.create(item=output_item(item["call_id"], "?"))
        assert "cut short" in call.until("error")["error"]["message"]
    assert summary(call.answer(script("Hello."))) == ["Hello."]
