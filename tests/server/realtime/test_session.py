"""A live session's rules and races, in this process, on stand-in stages."""

import asyncio
import json
import random
from contextlib import ExitStack
from functools import wraps
from itertools import pairwise

import pytest

from omni_core import Omni
from omni_core.api import InputError, Notice
from omni_core.config.server import ServerSettings
from omni_core.runtime.pipe import Pipe
from omni_core.server.errors import ApiError
from omni_core.server.realtime import conversation, duplex, event_socket
from omni_core.server.realtime.events import TurnDetection
from omni_core.server.realtime.formats import FORMATS
from omni_core.server.realtime.input_buffer import InputBuffer
from omni_core.server.realtime.route import LiveSessions
from omni_core.server.service import Service
from support.live import (
    BY_HAND,
    b64,
    call_item,
    connected,
    deploy,
    detection,
    message,
    notes,
    output_item,
    pcm,
    quiet,
    soon,
    speech,
)
from support.live_stages import BROKEN_SAMPLES, ENTRY_POINTS, WORDLESS_SAMPLES, StandInMouth

TURNS = ("ears", "writer", "mouth")
TOOLS = {"tools": [{"type": "function", "name": "f"}]}


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@pytest.fixture
def start(tmp_path, monkeypatch):
    info = tmp_path / "site/live-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: live\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setattr(duplex, "PACE_SECONDS", 0.03)
    with ExitStack() as stack:

        def start(*kinds, server=None, **settings):
            omni = Omni(deploy=deploy(tmp_path, *kinds, **settings))
            stack.callback(omni._runtime.close)  # `Omni.close` also collects garbage, slowly.
            return LiveSessions(Service(omni, server or ServerSettings(), "stand-in", None))

        yield start


def is_idle(sessions):
    return not any(pool.admitted for pool in sessions._service.pipeline.pools.values())


def word():
    return pcm(speech("Stop."))


def ending(response):
    return response["status"], response.get("status_details", {}).get("reason")


@in_a_loop
async def test_what_is_wrong_or_lacking_is_refused_by_name_and_the_session_goes_on(start):
    def update(**session):
        return "session.update", {"session": session}

    def item(role, **part):
        return "conversation.item.create", {"item": message("", role) | {"content": [part]}}

    def create(item):
        return "conversation.item.create", {"item": item}

    deep = json.loads('{"items":' * 400 + "{}" + "}" * 400)
    cases = {
        "'mcp'": update(tools=[{"type": "mcp", "server_label": "a", "server_url": "b"}]),
        "session.tool_choice.type": update(tool_choice={"type": "mcp", "server_label": "a"}),
        '"required"': update(tool_choice="any"),
        "tools.0.parameters": (
            "response.create",
            {"response": {"tools": [{"name": "f", "parameters": deep}]}},
        ),
        "eagerness": update(**detection(type="semantic_vad", eagerness=["low"])),
        "'mcp_call'": create({"type": "mcp_call"}),
        "`item.output`": create(output_item("a", 1)),
        "not in the conversation": create(output_item("a", "")),
        "JSON object": create(call_item("a", "[" * 9000)),
        "idle_timeout_ms": update(**detection(idle_timeout_ms=5000)),
        "threshold": update(**detection(threshold=2)),
        "noise_reduction": update(audio={"input": {"noise_reduction": {"type": "far_field"}}}),
        "24000": update(audio={"output": {"format": {"type": "audio/pcm", "rate": 16000}}}),
        "modalities": update(modalities=["text"]),
        "instructions": update(instructions="\ud800"),
        "'other'": update(model="other"),
        "'none'": ("response.create", {"response": {"conversation": "none"}}),
        "input_image": item("user", type="input_image", image_url="data:,"),
        "output_text": item("assistant", type="input_text", text="a"),
        "whole samples": item("user", type="input_audio", audio=b64(b"abc")),
        "base64": ("input_audio_buffer.append", {"audio": "?"}),
        "empty": ("input_audio_buffer.commit", {}),
        "No such response": ("response.cancel", {}),
        "'gone'": ("conversation.item.delete", {"item_id": "gone"}),
        "output_audio_buffer.clear": ("output_audio_buffer.clear", {}),
    }
    async with connected(start(*TURNS)) as line:
        for name, (kind, fields) in cases.items():
            line.send(kind, event_id=name, **fields)
            error = await line.error()
            assert (error["event_id"], error["type"]) == (name, "invalid_request_error")
            assert name in error["message"]
        for raw in (
            "",
            "[]",
            "[" * 9000,
            '{"type": []}',
            b"{}",
            " " * (event_socket.MAX_EVENT + 1),
        ):
            line.send_raw(raw)
            assert (await line.error())["type"] == "invalid_request_error"
        assert await line.update(line.session) == line.session
        line.ask("one two", metadata={"a": "b"}, max_output_tokens=1)
        response = await line.done()
        assert ending(response) == ("incomplete", "max_output_tokens")
        assert (response["metadata"], len(line.sound())) == ({"a": "b"}, 4800)


@in_a_loop
async def test_an_answer_whose_speech_was_cut_is_incomplete(start, monkeypatch):
    notice, speak = {"code": "speech_truncated", "message": "It was cut."}, StandInMouth.run

    def speak_until_cut(self, request, emit):
        speak(self, request, emit)
        emit(Notice(**notice))

    monkeypatch.setattr(StandInMouth, "run", speak_until_cut)
    async with connected(start(*TURNS)) as line:
        line.ask("one two")
        response = await line.done()
    assert ending(response) == ("incomplete", "max_output_tokens")
    assert response["notices"] == [notice]


@in_a_loop
async def test_the_model_is_given_the_conversation_as_it_was_edited(start, tmp_path):
    async with connected(start(*TURNS)) as line:
        await line.update({"instructions": "Be brief."} | BY_HAND)
        line.ask("aa bb cc dd")
        spoken = (await line.done())["output"][0]["id"]
        cut = {"item_id": spoken, "content_index": 0}
        line.send("conversation.item.truncate", audio_end_ms=401, **cut)
        assert "400 ms" in (await line.error())["message"]
        line.send("conversation.item.truncate", audio_end_ms=200, **cut)
        line.send("conversation.item.retrieve", item_id=spoken)
        assert (await line.until("retrieved"))["item"]["content"][0]["transcript"] == "aa bb"
        line.send("conversation.item.create", item=message("first"), previous_item_id="root")
        line.send("conversation.item.create", item=message("gone") | {"id": "x"})
        line.send("conversation.item.create", item=message("again") | {"id": "x"})
        assert (await line.error())["param"] == "item.id"
        line.send("conversation.item.delete", item_id="x")
        line.append(b"odd")
        line.send("input_audio_buffer.clear")
        line.commit(100)
        sound = [{"type": "input_audio", "audio": b64(bytes(12))}]
        line.send("conversation.item.create", item=message("") | {"content": sound})
        line.send("response.create")
        await line.done()
    assert [tuple(message.values()) for message in notes(tmp_path, "writer")[-1]] == [
        ("system", "Be brief."),
        ("user", "first\naa bb cc dd"),
        ("assistant", "aa bb"),
        ("user", "100 samples\n6 samples"),
    ]
    assert notes(tmp_path, "ears")[1:] == [100, 6]  # It is given no silence.


def outline(messages):
    """Each message's role and text, and the ids of the calls that it makes or answers."""
    return [
        (
            message["role"],
            message["content"],
            *(call["id"] for call in message.get("tool_calls", ())),
            *filter(None, [message.get("tool_call_id")]),
        )
        for message in messages
    ]


@in_a_loop
async def test_the_model_reads_each_call_beside_its_output_or_not_at_all(start, tmp_path):
    async def history():
        line.send("response.create")
        line.send("conversation.item.delete", item_id=(await line.done())["output"][0]["id"])
        return outline(notes(tmp_path, "writer")[-1])

    async with connected(start("writer")) as line:
        line.add(message("q"), message("wait", "assistant"), *map(call_item, ["a", "b", "slow"]))
        line.add(output_item("b", "B"), output_item("a", ""), call_item("c"), output_item("c", "C"))
        line.add(message("hurry"))
        early = [
            ("user", "q"),
            *[("assistant", "wait", "b", "a"), ("tool", "B", "b"), ("tool", "", "a")],
            *[("assistant", None, "c"), ("tool", "C", "c")],
            ("user", "hurry"),
        ]
        assert await history() == early
        line.add(output_item("slow", "S"))
        assert await history() == [*early, ("assistant", None, "slow"), ("tool", "S", "slow")]
        for item, complaint in [(output_item("a", "2"), "already has"), (call_item("a"), "taken")]:
            line.add(item | {"id": "again"})
            assert complaint in (await line.error())["message"]
        for item_id in ("call a", "call b", "output b", "output c", "output slow"):
            line.send("conversation.item.delete", item_id=item_id)
        line.add(output_item("c", "new"))
        assert await history() == [
            *[("user", "q"), ("assistant", "wait"), ("user", "hurry")],
            *[("assistant", None, "c"), ("tool", "new", "c")],
        ]
    deleted = [event["item_id"] for event in line.of("item.deleted")]
    assert deleted[2:8] == ["call a", "output a", "call b", "output b", "output c", "output slow"]


@in_a_loop
async def test_old_calls_are_dropped_with_their_outputs_and_questions(start, tmp_path, monkeypatch):
    async def use_tool(output):
        line.ask("call")
        line.add(output_item((await line.done())["output"][-1]["call_id"], output))
        line.send("response.create")
        return await line.done()

    async with connected(start("writer", context=30)) as line:
        await line.update(TOOLS)
        for turn in range(12):
            assert (await use_tool("word " * (1 + turn % 5 * 4)))["status"] == "completed"
        failed = await use_tool("word " * 30)
        assert failed["status_details"]["error"]["code"] == "context_length_exceeded"
        assert {messages[0]["role"] for messages in notes(tmp_path, "writer")[1:]} == {"user"}
        monkeypatch.setattr(conversation, "MAX_ITEMS", 3)
        assert (await use_tool("fits"))["status"] == "completed"
    for messages in notes(tmp_path, "writer")[1:]:
        calls = [call["id"] for message in messages for call in message.get("tool_calls", ())]
        assert calls == [each["tool_call_id"] for each in messages if each["role"] == "tool"]
    kept = {event["item"]["id"]: event["item"] for event in line.of("conversation.item.added")}
    for event in line.of("item.deleted"):
        del kept[event["item_id"]]
    kinds = [item["type"] for item in kept.values()]
    assert kinds == ["function_call", "function_call_output", "message"]


@in_a_loop
async def test_a_cancelled_answer_completes_no_call_and_truncation_keeps_one(start, tmp_path):
    async with connected(start(*TURNS)) as line:
        await line.update(TOOLS)
        line.ask("call ramble")
        call_id = (await line.until("arguments.delta"))["call_id"]
        line.add(output_item(call_id, "early"))
        assert "still being written" in (await line.error())["message"]
        await line.until("transcript.delta")
        line.send("response.cancel")
        assert [item["status"] for item in (await line.done())["output"]] == ["incomplete"] * 2
        line.ask("aa bb call")
        spoken, call = (await line.done())["output"]
        cut = {"content_index": 0, "audio_end_ms": 100}
        line.send("conversation.item.truncate", item_id=call["id"], **cut)
        assert "Only an assistant's sound" in (await line.error())["message"]
        line.send("conversation.item.truncate", item_id=spoken["id"], **cut)
        line.add(output_item(call["call_id"], "done"))
        line.commit(WORDLESS_SAMPLES)  # The output is still to be answered.
        line.send("response.create")
        await line.done()
    assert outline(notes(tmp_path, "writer")[-1][-2:]) == [
        ("assistant", "aa", call["call_id"]),
        ("tool", "done", call["call_id"]),
    ]


@in_a_loop
async def test_an_answer_that_may_call_is_placed_before_what_came_during_it(start, tmp_path):
    async with connected(start("writer")) as line:
        await line.update(TOOLS)
        (hold := tmp_path / "hold-writer").touch()
        line.ask("first")
        line.add(message("second"))
        await soon(lambda: len(line.of("conversation.item.added")) == 2)
        hold.unlink()
        await line.done()
    first, _, answer = line.of("conversation.item.added")
    assert answer["previous_item_id"] == first["item"]["id"]


@in_a_loop
async def test_semantic_vad_is_the_voice_detector_and_eagerness_is_its_silence(start):
    async with connected(start("ears")) as line:
        lengths = []
        for eagerness, silence in [("high", 300), (None, 600), ("low", 1200)]:
            session = await line.update(detection(type="semantic_vad", eagerness=eagerness))
            vad = session["audio"]["input"]["turn_detection"]
            assert (vad["type"], vad["silence_duration_ms"]) == ("server_vad", silence)
            assert session["notices"][0]["code"] == "semantic_vad_substituted"
            line.append(word() + quiet(1.6))
            started, stopped = await line.until("started"), await line.until("stopped")
            lengths.append(stopped["audio_end_ms"] - started["audio_start_ms"])
        assert lengths == sorted(lengths)
        assert lengths[2] - lengths[0] > 500
        assert "notices" not in await line.update(session)


@in_a_loop
async def test_g711_goes_both_ways(start, tmp_path):
    formats = {side: {"format": {"type": "audio/pcmu"}} for side in ("input", "output")}
    async with connected(start(*TURNS)) as line:
        line.append(b"ab")
        line.send("session.update", session={"audio": formats})
        assert "old format" in (await line.error())["message"]
        line.send("input_audio_buffer.clear")
        await line.update({"audio": formats})
        line.commit(50)
        line.send("response.create")
        await line.done()
    assert (notes(tmp_path, "ears")[-1], len(line.sound())) == (100, 1600)


@in_a_loop
async def test_failures_and_wordless_sound_end_their_response_only(start):
    async with connected(start(*TURNS)) as line:
        line.send("response.create")
        assert "nothing to answer" in (await line.done())["status_details"]["error"]["message"]
        line.commit(BROKEN_SAMPLES)
        line.send("response.create")
        assert "ZeroDivision" in (await line.until("transcription.failed"))["error"]["message"]
        assert (await line.done())["status"] == "failed"
        line.commit(WORDLESS_SAMPLES)
        line.send("response.create")
        assert ((await line.done())["status"], line.sound()) == ("completed", b"")
        for text, status in [("a fail", "failed"), ("b", "completed")]:
            line.ask(text)
            assert (await line.done())["status"] == status


@in_a_loop
async def test_a_question_is_answered_though_wordless_sound_follows_it(start):
    async with connected(start(*TURNS)) as line:
        line.commit(100)
        for expected in ("100 samples ", ""):
            line.commit(WORDLESS_SAMPLES)
            line.send("response.create")
            assert (await line.done())["output"][0]["content"][0]["transcript"] == expected


@in_a_loop
async def test_a_low_limit_on_seconds_ends_turns_and_leaves_the_session_hearing(start):
    async with connected(start("ears", server=ServerSettings(max_audio_seconds=1))) as line:
        sound = quiet(2) + pcm(speech("What is the capital of France?")) + quiet(1)
        for at in range(0, len(sound), 4800):
            line.append(sound[at : at + 4800])
        for _ in range(2):
            assert (await line.until("transcription.completed"))["usage"]["seconds"] < 1.04
        await line.update(BY_HAND)
        line.send("input_audio_buffer.clear")
        for _ in range(2):
            line.append(quiet(0.6))
        assert "--max-audio-seconds" in (await line.error())["message"]


@in_a_loop
async def test_memory_is_bounded_and_leaves_room_to_answer(start, tmp_path, monkeypatch):
    async with connected(start("writer", context=40)) as line:
        line.send("conversation.item.create", item=message("rule", "system"))
        for turn in range(20):
            line.ask(f"turn number {turn}")
            assert (await line.done())["usage"]["total_tokens"] < 40
        roles = [message["role"] for message in notes(tmp_path, "writer")[-1]]
        assert roles[:3] == ["system", "user", "assistant"]
        monkeypatch.setattr(conversation, "MAX_ITEMS", 3)
        line.ask("last")
        await line.done()
        assert len(line.of("conversation.item.added")) - len(line.of("item.deleted")) == 3


@in_a_loop
async def test_a_session_does_what_its_stages_can(start):
    async with connected(start("writer")) as line:
        line.append(b"ab")
        assert "cannot do transcription" in (await line.error())["message"]
        line.send("session.update", session={"output_modalities": ["audio"]})
        assert "cannot do spoken chat" in (await line.error())["message"]
        line.ask("hi")
        assert (await line.until("output_text.done"))["text"] == "hi "
    async with connected(start("ears")) as line:
        line.append(word() + quiet(1))
        await line.until("transcription.completed")
        line.send("response.create")
        assert "cannot do chat" in (await line.error())["message"]
    with pytest.raises(ApiError, match="It can do: speech"):
        async with connected(start("mouth")):
            pass


@in_a_loop
async def test_a_turn_that_may_not_interrupt_is_answered_afterwards(start, tmp_path):
    async with connected(start(*TURNS)) as line:
        await line.update(detection(interrupt_response=False))
        (hold := tmp_path / "hold-writer").touch()
        line.ask("one")
        line.append(word() + quiet(1))
        await line.until("transcription.completed")
        hold.unlink()
        assert [(await line.done())["status"] for _ in range(2)] == ["completed"] * 2


@in_a_loop
async def test_limits_on_sessions_sound_and_turns(start, tmp_path):
    pending = {"max_pending_input_bytes_per_session": 1000, "max_pending_turns_per_session": 2}
    sessions = start(*TURNS, limits={"max_sessions": 1, **pending})
    async with connected(sessions) as line:
        with pytest.raises(ApiError, match="max_sessions"):
            async with connected(sessions):
                pass
        await line.update(BY_HAND)
        (hold := tmp_path / "hold-ears").touch()
        for _ in range(3):
            line.commit(150)
        assert (await line.error())["code"] == "too_many_pending_turns"
        line.append(bytes(101))
        assert (await line.error())["code"] == "input_audio_buffer_full"
        hold.unlink()
        await soon(lambda: len(line.of("conversation.item.done")) == 2)
        line.commit(350)
        assert (await line.until("committed"))["previous_item_id"]
    async with connected(sessions):
        pass


@in_a_loop
async def test_the_first_open_has_a_cold_start_budget_and_an_equally_slow_second_times_out(
    start, tmp_path
):
    sessions, hold = start(*TURNS, limits={"open_timeout_s": 0.05}), tmp_path / "hold-writer"
    hold.touch()
    async with connected(sessions, opens=False) as line:
        await soon(lambda: notes(tmp_path, "writer"))
        await asyncio.sleep(0.2)  # Longer would do as well.
        hold.unlink()
        await line.until("session.created")
    hold.touch()
    async with connected(sessions, opens=False) as line:
        assert "0.05 s (`open_timeout_s`)" in (await line.error())["message"]
        await line.task
    assert line.code == 1013
    await soon(lambda: is_idle(sessions))


@in_a_loop
async def test_a_session_expires_or_drains_only_after_its_response(start, tmp_path):
    for code, limits in [(1000, {"idle_ttl_s": 0.1}), (1001, {})]:
        sessions = start(*TURNS, limits=limits)
        async with connected(sessions, opens=False) as line:
            line.ask("ramble")
            await line.until("transcript.delta")
            if code == 1001:
                sessions._service.draining.set()
            await soon(lambda: len(line.of("transcript.delta")) > 60)  # 0.3 s at least.
            line.send("response.cancel")
            assert ending(await line.done()) == ("cancelled", "client_cancelled")
            await line.task
        assert (line.code, line.events[-1]["type"]) == (code, "error")


@in_a_loop
async def test_a_client_that_reads_nothing_holds_its_answer_back_and_can_still_cancel(start):
    sessions = start(*TURNS)
    async with connected(sessions) as line:
        line.reading.clear()
        line.ask("word " * 2000)
        calls = sessions._service.pipeline
        await soon(lambda: any(len(call._output.waiting()) == 64 for call in calls._groups))
        line.send("response.cancel")
        await soon(lambda: is_idle(sessions))
        line.reading.set()
        assert (await line.done())["status"] == "cancelled"
        assert len(line.sound()) < 2**18


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kinds", [TURNS, ("duplex",)], ids=["turns", "duplex"])
@in_a_loop
async def test_each_response_ends_exactly_once_whatever_races(start, kinds, seed):
    """`Line` checks each event as it comes. The session ends by expiry, a drain or a failure."""
    chance, clip = random.Random(seed), word()[:20_000]
    sessions = start(*kinds, limits={"idle_ttl_s": 0.1, "max_silence_s": 3}, words=2)
    async with connected(sessions, opens=False) as line:
        line.send("session.update", session=detection(silence_duration_ms=64))
        if seed % 2:
            line.send("session.update", session=TOOLS)
        line.ask("a " * 30)
        await soon(lambda: line.of("response.created"))
        moves = [
            lambda: line.ask(chance.choice(["a b", "a fail", "a " * 30, "call a call"])),
            lambda: line.send("response.create"),
            lambda: line.send("response.cancel"),
            lambda: line.append(clip),
            lambda: line.append(quiet(0.3)),
            lambda: line.commit(BROKEN_SAMPLES),
            sessions._service.draining.set,
        ]
        for move in chance.choices(moves, [12, 12, 6, 6, 6, 1, 1], k=25):
            move()
            await asyncio.sleep(chance.choice([0, 0, 0.001, 0.01, 0.03]))
        await soon(line.task.done)
    assert len(line.of("response.created")) == len(line.of("response.done"))
    ends = [event["response"].get("status_details", {}) for event in line.of("response.done")]
    for error in filter(None, (event.get("error") for event in line.of("error") + ends)):
        is_meant = error["code"] == "shutting_down" or "ZeroDivision" in error["message"]
        assert is_meant or error["type"] != "server_error"
    await soon(lambda: is_idle(sessions))


def turn():
    """It is cut where the turn ends. Sound after that would race with the server's silence."""
    data = word() + quiet(0.9)
    _, stop = InputBuffer(form := FORMATS["audio/pcm"], 2**23).feed(data, TurnDetection())[1]
    return data[: stop.ms * form.bytes_per_ms]


def given(folder):
    """What the stand-in has taken since the warm-up, without the sound."""
    return [note for note in notes(folder, "duplex")[3:] if note != "sound"]


@in_a_loop
async def test_silence_planned_before_an_answer_opens_goes_to_it(start, tmp_path):
    async with connected(start("duplex", words=3, limits={"max_silence_s": 100})) as line:
        await line.update({"instructions": "Be brief."})
        line.append(turn())
        response = await line.done()
        assert response["output"][0]["content"][0]["transcript"] == "word word word "
        assert (response["status"], len(line.sound())) == ("completed", 3 * 4800)
        assert notes(tmp_path, "duplex")[2] == [{"role": "system", "content": "Be brief."}]
        line.send("session.update", session={"instructions": "Be long."})
        assert "fixed by its first input" in (await line.error())["message"]
        line.send("conversation.item.create", item=message("hi"))
        assert "its own memory" in (await line.error())["message"]
        line.send("session.update", session=TOOLS)
        assert "takes no `tools`" in (await line.error())["message"]


@in_a_loop
async def test_silence_is_paced_and_capped_and_what_came_before_the_answer_counts(
    start, tmp_path, monkeypatch
):
    moments, second = [], duplex.DuplexSpeaker._second_of_silence
    async with connected(start("duplex", words=99, limits={"max_silence_s": 4})) as line:
        monkeypatch.setattr(
            duplex.DuplexSpeaker,
            "_second_of_silence",
            lambda self: moments.append(duplex.time.monotonic()) or second(self),
        )
        (hold := tmp_path / "hold-duplex").touch()
        line.append(turn())
        line.send("response.create")
        await line.until("response.created")
        hold.unlink()
        assert ending(await line.done()) == ("incomplete", "max_output_tokens")
        await soon(lambda: "cancelled" in given(tmp_path))
    assert given(tmp_path) == ["silence"] * 4 + ["cancelled"]
    assert min(b - a for a, b in pairwise(moments)) >= duplex.PACE_SECONDS  # Load only adds.


@pytest.mark.parametrize("has_opened", [False, True])
@in_a_loop
async def test_silence_never_survives_a_barge_in(start, tmp_path, monkeypatch, has_opened):
    feeds, hold = [], tmp_path / "hold-duplex"
    monkeypatch.setattr(duplex, "_new_feed", lambda: feeds.append(Pipe(999, 1)) or feeds[-1])
    sessions = start("duplex", words=10**6 * has_opened, limits={"max_silence_s": 9999})
    async with connected(sessions) as line:
        line.append(turn())
        await line.until("transcript.delta" if has_opened else "committed")
        await soon(lambda: "silence" in given(tmp_path))
        hold.touch()
        await soon(lambda: (tmp_path / "held").exists() and feeds[0].waiting())
        before = given(tmp_path)
        line.append(word()[:20_000])
        await line.until("speech_started")
        await line.update({})
        hold.unlink()
        await soon(lambda: not feeds[0].waiting() and notes(tmp_path, "duplex")[-1] == "sound")
        assert given(tmp_path) == [*before, "cancelled"]
        endings = [ending(event["response"]) for event in line.of("response.done")]
        assert (endings, line.active) == ([("cancelled", "turn_detected")] * has_opened, None)
        assert "late " not in [event["delta"] for event in line.of("transcript.delta")]


@in_a_loop
async def test_a_full_duplex_stage_that_fails_ends_its_response_and_its_session(start):
    async with connected(start("duplex", words=1, limits={"max_silence_s": 9999})) as line:
        line.send("response.create")
        line.commit(BROKEN_SAMPLES)
        assert (await line.done())["status"] == "failed"
        await line.task
    assert line.code == 1011
    with pytest.raises(InputError, match="full-duplex, so runs alone"):
        start("duplex", "ears")
