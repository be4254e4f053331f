"""Starts the tests' Python processes by forking an interpreter that has already imported torch.

Importing torch, transformers and diffusers takes seven seconds, and the tests start hundreds of
commands, servers and workers. After `install`, `subprocess` forks each of them from one warm
interpreter instead. The result is a real child process, with its own id, signals and exit code.
The warm interpreter imports nothing of omni's, so each child still imports omni for itself.

Run as a script, this file is that warm interpreter.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import runpy
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

LIBRARIES = [
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "diffusers.pipelines.pipeline_utils",
    "fastapi",
    "uvicorn",
    "av",
]

# Python or one of the libraries reads these as it starts, so changing one needs a new interpreter.
READ_AT_START = (
    *("PYTHON", "LANG", "LC_", "LD_", "MALLOC_", "HOME", "XDG_CACHE_HOME"),
    *("HF_", "TRANSFORMERS_", "DIFFUSERS_", "TORCH", "TRITON_", "OMP_", "CUDA_"),
)
MAY_CHANGE = {
    *("PYTHONPATH", "OMP_NUM_THREADS"),  # `run` applies these after the fork.
    # The `omni` command sets these, and tests also call it in their own process.
    *("DIFFUSERS_VERBOSITY", "TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"),
}

PR_SET_CHILD_SUBREAPER = 36


class Command(NamedTuple):
    mode: str
    """Python's own flag: "-m" for a module, or "-c" for source text."""
    program: str
    arguments: list
    folder: str
    environment: dict
    descriptors: list
    """The numbers that the files sent with this command must have in the child."""
    is_new_session: bool


class Launcher:
    """Stands in for the function with which `subprocess` forks and executes a command."""

    def __init__(self, connection=None):
        self.is_enabled = True
        self.interpreter = None
        self._connection = connection
        self._environment = dict(os.environ)
        self._fork_exec = subprocess._fork_exec
        self._lock = threading.Lock()

    def __call__(self, *call):
        words, _, _, kept, folder, variables, stdin, _, _, stdout, _, stderr = call[:12]
        _, error_pipe, _, is_new_session, process_group = call[12:17]
        environment = dict(os.environ)
        if variables is not None:
            environment = dict(os.fsdecode(variable).split("=", 1) for variable in variables)
        program = python_program([os.fsdecode(word) for word in words])
        is_plain = process_group == -1 and not any(map(callable, call))  # It has no preexec_fn.
        if not (self.is_enabled and program and is_plain and self._suits(environment)):
            return self._fork_exec(*call)
        files = {i: i if file == -1 else file for i, file in enumerate((stdin, stdout, stderr))}
        files |= {file: file for file in kept if file != error_pipe}
        folder = os.path.realpath(folder or ".")
        command = Command(*program, folder, environment, list(files), is_new_session)
        with self._lock:
            return self._fork(command, files.values())

    def _suits(self, environment):
        changed = {name for name, _ in environment.items() ^ self._environment.items()}
        return not any(name.startswith(READ_AT_START) for name in changed - MAY_CHANGE)

    def _fork(self, command, files):
        if self._connection is None:
            self._connection, far = Pipe()
            with far:
                self.interpreter = subprocess.Popen(
                    [sys.executable, "-P", __file__, str(far.fileno())],
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[far.fileno()],
                )
        with adopting_orphans():
            self._connection.send(tuple(command))
            for file in files:
                send_handle(self._connection, file, None)
            return self._connection.recv()

    def close(self):
        if self.interpreter:
            self._connection.close()
            self.interpreter.wait()


def install(connection=None):
    launcher = Launcher(connection)
    subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = launcher, False
    return launcher


def python_program(words):
    """The mode, program and arguments of a command that may be forked, or else None."""
    if words[0] != sys.executable:
        return None
    flags_and_rest = ["-P", "-m", *words[2:]] if words[1:2] == ["-Pm"] else words[1:]
    match flags_and_rest:
        case ["-P", "-m", module, *arguments] if module.startswith("omni_core"):
            return "-m", module, arguments
        # A script that looks at what is imported has to start with nothing imported.
        case ["-P", "-c", source, *arguments] if "sys.modules" not in source:
            return "-c", source, arguments
    return None


@contextmanager
def adopting_orphans():
    """Makes this process the parent of any descendant whose own parent ends meanwhile."""
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def serve(connection):
    """Forks a child for each command. It returns only in a child, with that child's command."""
    while True:
        try:
            command = Command(*connection.recv())
        except (EOFError, ConnectionError, KeyboardInterrupt):
            os._exit(0)
        files = [recv_handle(connection) for _ in command.descriptors]
        reader, writer = Pipe(duplex=False)
        # The middle process ends at once, so the process that asked adopts the child.
        middle = os.fork()
        if middle == 0:
            if os.fork():
                os._exit(0)
            if command.is_new_session:
                os.setsid()
            writer.send(os.getpid())
            for end in (connection, reader, writer):
                end.close()
            return command, files
        os.waitpid(middle, 0)
        with reader, writer:
            for file in files:
                os.close(file)
            connection.send(reader.recv())


def take_files(files, numbers):
    """Gives each file its number, without closing another that holds that number for now."""
    spares = [fcntl.fcntl(file, fcntl.F_DUPFD, max(*numbers, *files) + 1) for file in files]
    for file in files:
        os.close(file)
    for spare, number in zip(spares, numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)


def run(command):
    """Sets up what a new interpreter would have read as it started, then runs the program."""
    import numpy
    import torch

    os.chdir(command.folder)
    tempfile.tempdir = None
    buffering = 1 if os.environ.get("PYTHONUNBUFFERED") else -1
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", buffering, closefd=False)  # noqa: SIM115
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    importlib.invalidate_caches()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    torch.default_generator.seed()
    numpy.random.seed()
    sys.argv = [command.mode, *command.arguments]
    if command.mode == "-m":
        runpy.run_module(command.program, run_name="__main__", alter_sys=True)
    else:
        main = sys.modules["__main__"] = type(sys)("__main__")
        exec(command.program, vars(main))


def main(connection):
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # Otherwise each child's first collection copies the whole heap.
    while True:
        command, files = serve(connection)
        take_files(files, command.descriptors)
        os.environ.clear()
        os.environ.update(command.environment)
        if command.program == "omni_core.runtime.executors.worker":
            return run(command)
        # The child may start workers, so it keeps a warm copy of itself to fork them from.
        near, connection = Pipe()
        if os.fork():
            break
        near.close()
        nothing = os.open(os.devnull, os.O_RDWR)  # It must not hold the child's pipes open.
        for number in command.descriptors:
            os.dup2(nothing, number)
        os.close(nothing)
    connection.close()
    install(near)
    return run(command)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
