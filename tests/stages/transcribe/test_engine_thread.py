"""The engine's thread, at the end of its life and of its process's."""

import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest

from omni_core.api import OmniError
from omni_core.stages.transcribe import engine_thread
from omni_core.stages.transcribe.engine_thread import EngineThread


def test_it_serves_a_thread_that_outlives_the_main_one():
    program = """
import runpy, sys, threading, types
sys.modules["omni_core.api"] = types.SimpleNamespace(OmniError=RuntimeError)  # It imports torch.
engine = runpy.run_path(sys.argv[1])["EngineThread"](lambda: False, print)

def late():
    threading.main_thread().join()
    print(engine.call(lambda: "served"))

threading.Thread(target=late).start()
"""
    command = [sys.executable, "-c", program, engine_thread.__file__]
    assert subprocess.check_output(command, text=True, timeout=60) == "served\n"


def test_stopping_fails_what_is_left_and_refuses_more():
    is_working, may_finish, reasons = threading.Event(), threading.Event(), []

    def work():
        is_working.set()
        may_finish.wait()
        return False

    thread = EngineThread(work, reasons.append)
    is_working.wait()
    thread.call_soon(print, outcome := Future())
    threading.Timer(0.2, may_finish.set).start()
    thread.stop()
    assert "closed" in str(outcome.exception(0))
    assert "closed" in str(reasons[0])
    with pytest.raises(OmniError, match="closed"):
        thread.call(print)
