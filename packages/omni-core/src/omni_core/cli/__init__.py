"""The `omni` command. Each subcommand is imported only when it runs, so that help is instant."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib import import_module

from omni_core.cli.parser import build_parser
from omni_core.plugin.errors import InputError, OmniError
from omni_core.runtime.stage_errors import summarize_with_stage


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the `omni` command, and returns its exit status. `argv` defaults to the process's."""
    status = _run(argv)
    # A stage that hung or was interrupted may be in native code, where a normal exit would abort.
    if argv is None and status and any(t.name.startswith("omni-") for t in threading.enumerate()):
        sys.stdout.flush()
        os._exit(status)
    return status


def _exit_on_signal(number: int, frame: object) -> None:
    sys.exit(128 + number)


def _run(argv: Sequence[str] | None) -> int:
    arguments = build_parser().parse_args(argv)
    # Unwinding, as for Ctrl-C, removes partial files and ends child processes.
    signal.signal(signal.SIGTERM, _exit_on_signal)
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    if arguments.command == "generate" and not is_under_nohup:
        signal.signal(signal.SIGHUP, _exit_on_signal)
    try:
        status: int = import_module(f"omni_core.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("omni: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader left, as `head` does. Python would complain at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if arguments.debug:
            traceback.print_exc()
        hint = "" if isinstance(error, OmniError) or arguments.debug else " (--debug shows where)"
        print(f"omni: error: {summarize_with_stage(error)}{hint}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return status
