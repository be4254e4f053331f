"""Compiles a grammar once in a process of its own, to find out whether that is safe.

A few kilobytes of schema can make llguidance take minutes or gigabytes, or overflow its stack, and
none of that can be stopped inside a server's process. Run as a script, this file is the trial. It
imports only the standard library and llguidance, so that it starts in tens of milliseconds.
"""

import resource
import signal
import sys

MAX_SECONDS = 2
"""Of processor time, so that a busy machine refuses no more grammars than an idle one. 128 tools
with a dozen arguments each take about a fifth of it."""
MAX_BYTES = 512 * 2**20
_STACK_BYTES = 1536 * 2**10
"""Less than the stack of any thread that will compile the grammar again."""


def _compile(library_folder: str) -> None:
    sys.path.append(library_folder)
    from llguidance import LLMatcher

    grammar = sys.stdin.buffer.read().decode()
    limits = {resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        limits |= {resource.RLIMIT_DATA: MAX_BYTES, resource.RLIMIT_STACK: _STACK_BYTES}
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
    LLMatcher.validate_grammar(grammar)  # The compilation that follows reports ordinary errors.


if __name__ == "__main__":
    _compile(sys.argv[1])
