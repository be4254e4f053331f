"""Stand-ins for live voice. None is a model: each does what its input's words or length say."""

import json
import secrets
import time
from pathlib import Path

import numpy as np

from omni_core.api import Audio, Chunk, Stage, Text, ToolCall
from omni_core.plugin.errors import ContextLengthError

ENTRY_POINTS = """
[omni.stages]
ears = support.live_stages:StandInEars
writer = support.live_stages:StandInWriter
mouth = support.live_stages:StandInMouth
duplex = support.live_stages:StandInDuplex
"""
BROKEN_SAMPLES, WORDLESS_SAMPLES = 777, 778


def tone(seconds=0.1, rate=16000):
    waveform = 0.5 * np.sin(np.arange(int(seconds * rate), dtype=np.float32) * 2765 / rate)
    return Audio(sample=0, waveform=waveform[None], sample_rate=rate)


class StandIn(Stage):
    """It notes what it is given in its `folder`, and waits while that has `hold-KIND`."""

    takes, makes, concurrency = (Text,), Text, 4

    def __init__(self, setup):
        self.extras = setup.settings["engine_extras"]
        self.folder = Path(self.extras["folder"])

    def note(self, value):
        with (self.folder / f"{self.kind}.jsonl").open("a") as file:
            file.write(json.dumps(value) + "\n")

    def hold(self, emit):
        while (self.folder / f"hold-{self.kind}").exists():
            (self.folder / "held").touch()
            time.sleep(0.002)
            emit(Chunk())

    def check(self, request):
        pass

    def close(self):
        pass


class StandInEars(StandIn):
    kind, takes, options = "ears", (Audio,), ("language",)

    def run(self, request, emit):
        is_file = isinstance(request.input, bytes)  # Each of its bytes counts as a sample.
        self.note(count := len(request.input) if is_file else request.input.waveform.size)
        self.hold(emit)
        if count == BROKEN_SAMPLES:
            raise ZeroDivisionError("the ears broke")
        text = "" if count == WORDLESS_SAMPLES else f"{count} samples"
        emit(Text(sample=0, text=text, finish_reason="stop"))


class StandInWriter(StandIn):
    """Repeats the last message. A token is a word. It fails at "fail", and "ramble" never ends.

    For the word "call", it calls the function `f`.
    """

    kind = "writer"
    options = ("messages", "max_tokens", "tools", "tool_choice", "parallel_tool_calls")

    def effective(self):
        return {"max_model_len": self.extras.get("context", 10**6)}

    def count(self, request):
        messages = request.options.get("messages", ())
        return sum(len((message["content"] or "call").split()) for message in messages)

    def check(self, request):
        if self.count(request) >= self.effective()["max_model_len"]:
            raise ContextLengthError("The prompt is over `max_model_len`. Shorten it.")

    def run(self, request, emit):
        self.note(messages := request.options.get("messages"))
        self.hold(emit)
        words = (messages[-1]["content"] if messages else request.prompt).split()
        for index, word in enumerate(said := words[: request.options.get("max_tokens")]):
            if word == "call":
                call = ToolCall(index=index, id=secrets.token_hex(4), name="f", arguments="{}")
                emit(Text(sample=0, text="", tokens=(0,), tool_calls=(call,)))
                continue
            if word == "fail":
                raise ZeroDivisionError("the writer broke")
            emit(Text(sample=0, text=f"{word} ", tokens=(0,)))
            while word == "ramble":
                time.sleep(0.005)
                emit(Text(sample=0, text="on ", tokens=(0,)))
        reason = "stop" if said == words else "length"
        emit(Text(sample=0, text="", finish_reason=reason, prompt_tokens=self.count(request)))


class StandInMouth(StandIn):
    """A tenth of a second of one tone for each word."""

    kind, makes, streams_input, options = "mouth", Audio, True, ("voice", "speed")

    def run(self, request, emit):
        for chunk in request.upstream:
            for _ in chunk.text.split():
                emit(tone())


class StandInDuplex(StandIn):
    """After any sound, it says one word for each second of silence, up to `words` of them."""

    kind, takes, makes, options = "duplex", (Audio,), Audio, ("messages", "voice")
    full_duplex, concurrency = True, 2

    def run(self, request, emit):
        self.note(request.options.get("messages"))
        left = 0
        for chunk in request.upstream:
            if isinstance(chunk, Text):
                self.note(chunk.finish_reason)
                emit(Text(sample=0, text="late "))
                left = 0
                emit(chunk)
            elif chunk.waveform.size == BROKEN_SAMPLES:
                raise ZeroDivisionError("the stage broke")
            elif chunk.waveform.any() or chunk.waveform.size != chunk.sample_rate:
                self.note("sound")
                left = self.extras["words"]
            else:
                self.note("silence")
                if left:
                    left -= 1
                    emit(tone())
                    emit(Text(sample=0, text="word ", finish_reason=None if left else "stop"))
            self.hold(emit)
