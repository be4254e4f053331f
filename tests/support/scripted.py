"""Stage kinds and a connector, as another package would add them. Light, and told what to do."""

import logging
import os
import pickle
import sys
import tempfile
import threading
import time
from importlib import metadata
from pathlib import Path

import torch

from omni_core.api import (
    Chunk,
    Connector,
    InputError,
    Linear,
    Picture,
    Progress,
    Stage,
    Tensors,
    Text,
)
from omni_core.runtime import threads

ENTRY_POINTS = """
[omni.stages]
words = support.scripted:Words
tensors = support.scripted:MakesTensors
looks = support.scripted:Looks
reads = support.scripted:Reads
sums = support.scripted:Sums
double = support.scripted:Doubles
steps = support.scripted:Steps
mixed = support.scripted:Mixes
naps = support.scripted:Naps
[omni.connectors]
Files = support.scripted:Files
Broken = a_library_that_is_missing:Connector
"""


class Words(Stage):
    """Says each word of its input, with its `mark`. A word `N:action` makes stage N do that."""

    takes, options, makes = (Text,), ("repeat",), Text

    def __init__(self, setup):
        self.id, self.extras = setup.stage_id, setup.settings["engine_extras"]
        self.streams_input = self.extras.get("streams", True)
        self.concurrency = setup.settings["max_num_seqs"] or 1
        self.said, self.closed, self.platform = [], False, type(setup.platform).__name__
        # For a test in another process to read.
        self.journal = Path(metadata.distribution("scripted").locate_file(f"stage-{self.id}"))
        self.kernels = setup.kernels
        if self.extras.get("lacks_a_key"):
            raise KeyError("at load")
        if Path(self.extras.get("broken_while", "/nowhere")).exists():
            raise RuntimeError("its weights are gone")
        time.sleep(self.extras.get("start_seconds", 0))

    def check(self, request):
        if request.prompt == "refuse":
            raise InputError("Say something else.")
        if request.prompt == "lookup":
            raise KeyError("in check")

    def run(self, request, emit):
        if request.upstream is not None and self.streams_input:
            words = (word for chunk in request.upstream for word in chunk.text.split())
        else:
            words = request.prompt.split() * request.options.get("repeat", 1)
        held = []
        for word in words:
            action, _, argument = word.rstrip("ab").removeprefix(f"{self.id}:").partition("=")
            if word.startswith(f"{self.id}:"):
                word = self.act(action, argument, request, emit)
            self.said.append(word)
            with self.journal.open("a") as journal:
                print(word, file=journal)
            held.append(Text(sample=0, text=f"{word}{self.extras.get('mark', '')} "))
            if not self.extras.get("holds"):
                emit(held.pop())
        for chunk in held:
            emit(chunk)

    def act(self, action, argument, request, emit):
        if action == "raise":
            raise ZeroDivisionError("it broke")
        if action == "lookup":
            raise KeyError("in run")
        if action == "linear":
            self.kernels.apply(Linear(input=torch.ones(2, 16), weight=torch.ones(16, 16)))
        if action == "thread":
            return str(threading.get_native_id())
        if action == "idle":
            threads.IDLE_SECONDS = float(argument)
        while action == "poll":
            time.sleep(0.01)
            emit(Chunk())
        if action == "reject":
            raise InputError("That word is bad.")
        if action == "exit":
            os._exit(3)
        if action == "once" and not Path(argument).exists():
            Path(argument).touch()
            os._exit(3)
        if action == "warn":
            logging.getLogger("omni_core").warning("It is %s.", argument)
        while action in ("hang", "wait") and not Path(argument).exists():
            time.sleep(0.01)
            if action == "wait":
                emit(Progress(step=0, total=1))
        return {"pid": str(os.getpid()), "seed": str(request.seed)}.get(action, "done")

    def explain(self):
        return [f"It has said {len(self.said)} words."]

    def effective(self):
        names = "TEST_DEVICES", "GREETING", "HOME", "ASCEND_RT_VISIBLE_DEVICES"
        environment = {name: os.environ.get(name) for name in names} | {"platform": self.platform}
        cores = sorted(os.sched_getaffinity(0))
        return {"threads": torch.get_num_threads(), "cores": cores, **environment}

    def close(self):
        self.closed = True
        with self.journal.with_suffix(".closed").open("a") as journal:
            print("closed", file=journal)


class Naps(Words):
    """Has a sleep at level 1. Its waking fails, or waits, while a file in its extras exists."""

    def __init__(self, setup):
        super().__init__(setup)
        self.rank, self.is_asleep = setup.rank, False

    def note(self, event):
        with self.journal.with_suffix(".naps").open("a") as journal:
            print(f"{event}{self.rank}", file=journal)

    def is_told(self, key):
        return Path(f"{self.extras.get(key, '/nowhere')}{self.rank}").exists()

    def check(self, request):
        assert not self.is_asleep

    def sleep(self):
        assert not self.is_asleep
        self.is_asleep = True
        self.note("sleep")
        return self.wake

    def wake(self):
        if self.is_told("full_while"):
            raise torch.OutOfMemoryError("The device is full.")
        if self.is_told("slow_while"):
            self.note("waking")
        while self.is_told("slow_while"):
            time.sleep(0.01)
        self.is_asleep = False
        self.note("wake")


class Looks(Words):
    """A stand-in for a model that sees: it says its picture's size."""

    takes = (Text, Picture)

    def run(self, request, emit):
        emit(Text(sample=0, text="{}x{}".format(*request.input.size)))


class Reads(Words):
    """Says its input file's text and folder."""

    def run(self, request, emit):
        if not (text := Path(request.input).read_text()[:20]):
            raise InputError(f"{request.input} is empty.")
        emit(Text(sample=0, text=f"{text} {Path(request.input).parent}"))


class Sums(Words):
    takes = (Tensors,)

    def run(self, request, emit):
        for chunk in request.upstream:
            emit(Text(sample=0, text=f"{chunk.tensors['large'].add_(1)[0, 0]:g} "))


class MakesTensors(Words):
    makes = Tensors

    def run(self, request, emit):
        for number in range(request.options.get("repeat", 1)):
            large = torch.full((512, 256), float(number), dtype=torch.bfloat16).T
            emit(Tensors(sample=0, tensors={"large": large, "small": torch.tensor(number)}))


class Doubles(MakesTensors):
    takes = (Tensors,)

    def run(self, request, emit):
        for chunk in request.upstream:
            emit(Tensors(sample=0, tensors={k: 2 * v for k, v in chunk.tensors.items()}))
            emit(Chunk())


class Steps(Words):
    """Waits for a full batch. One thread then offers each request its next word, step by step."""

    def __init__(self, setup):
        super().__init__(setup)
        self.batch = []
        self.gathered = threading.Barrier(self.concurrency, self.run_batch)

    def run(self, request, emit):
        self.batch.append((request.prompt.split(), emit))
        self.gathered.wait()

    def run_batch(self):
        batch, self.batch = self.batch, []
        for step in range(len(batch[0][0])):
            for words, emit in batch:
                assert emit.offer(Text(sample=0, text=f"{words[step]} "))
            for _, emit in batch:
                emit.flush()


class Unreadable:
    def __reduce__(self):
        return int, ("it cannot be unpickled",)


class Mixes(MakesTensors):
    """Emits a numbered tensor for each word: "small", "large" or "unreadable". All share memory."""

    def run(self, request, emit):
        buffer = torch.empty(2**15)
        for number, word in enumerate(request.prompt.split() * request.options.get("repeat", 1)):
            with self.journal.open("a") as journal:
                print(word, file=journal)
            values = {"small": buffer[:4], "large": buffer, "unreadable": Unreadable()}
            buffer.fill_(number)
            emit(Tensors(sample=0, tensors={word: values[word]}))


class Files(Connector):
    def __init__(self, extra):
        self.folder = extra["folder"]

    def put(self, chunk):
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as file:
            pickle.dump(chunk, file)
        return file.name

    def get(self, ticket):
        return pickle.loads(Path(ticket).read_bytes())

    def close(self):
        print("closed", file=sys.stderr)
