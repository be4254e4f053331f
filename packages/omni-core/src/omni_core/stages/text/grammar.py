"""Compiles the grammars that hold an answer to a form, with llguidance."""

import hashlib
import json
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from cachetools import LRUCache, cached

from omni_core.api import InputError, OmniError
from omni_core.plugin.errors import summarize
from omni_core.stages.text import grammar_trial
from omni_core.stages.text.matcher import GrammarMatcher
from omni_core.stages.text.schemas import enforceable_schema

_SPACING = {"item_separator": ", ?", "key_separator": ": ?", "whitespace_flexible": False}
"""One line, spaced as `json.dumps` does or not at all. Given free whitespace, a model may never
write anything else."""
_REMEMBERED_GRAMMARS = 4096
_TRIAL_SLOTS = threading.Semaphore(4)
_ERROR_PLACE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")


def json_expression(schema: Mapping[str, Any], *, strict: bool) -> str:
    """Returns the Lark expression for JSON that fits a schema, or refuses the schema.

    Unless it is `strict`, keywords that cannot be enforced are passed over.
    """
    options = {"x-guidance": _SPACING | {"lenient": not strict}}
    return f"%json {json.dumps(enforceable_schema(schema, strict=strict) | options)}"


class GrammarCompiler:
    """A GrammarCompiler compiles Lark grammars for one model's tokens. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_tokens = sorted(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: Any = None
        self._unreadable: str | None = None
        """Why llguidance cannot read the tokenizer, once it has tried."""
        self._checked: LRUCache[bytes, bool] = LRUCache(_REMEMBERED_GRAMMARS)

    def check(self, grammar: str) -> None:
        """Refuses a grammar that cannot be compiled. The second check of a grammar is free."""
        digest = _digest(grammar)
        with self._lock:
            if self._checked.get(digest):
                return
        self.matcher(grammar).bitmask((), 0, self._vocab_size)
        with self._lock:
            self._checked[digest] = True

    def matcher(self, grammar: str) -> GrammarMatcher:
        """Returns a new matcher, at the start of the grammar.

        Each is compiled anew. llguidance's copies share one lexer, and fail together.
        """
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._read_vocabulary()
        if vocabulary is None or not self._end_tokens:
            cause = self._unreadable or "it has no end token"
            raise InputError(
                f"This model's tokenizer cannot follow a grammar ({cause}). Leave out "
                "`response_format`, and forced or strict tools."
            )
        if excess := _excess_in_trial(grammar):
            raise InputError(
                f"The schema is too large: compiling it {excess}. Use fewer or simpler `$ref`, "
                "`allOf`, `pattern` and bounds."
            )
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise _unsupported(matcher.get_error())
        return GrammarMatcher(matcher, vocabulary)

    def accepts(self, grammar: str, text: str) -> bool:
        """Returns whether the whole of a text follows the grammar."""
        matcher = self.matcher(grammar)
        try:
            # Unlike the tokenizer's own way, this leaves the name of a control token as text.
            tokens = self._vocabulary.greedy_tokenize(text)
        except UnicodeEncodeError:
            return False
        return matcher.can_end_after(tokens)

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token stands for. A special token gives its name."""
        vocabulary = self._read_vocabulary()
        if vocabulary is None:
            return bytes(self._tokenizer.decode([token]).encode())
        return bytes(vocabulary.decode_bytes([token]))

    def _read_vocabulary(self) -> Any:
        """Returns llguidance's form of the tokenizer, or None if it cannot read that."""
        with self._lock:
            if self._vocabulary is None and self._unreadable is None:
                try:
                    self._vocabulary = self._convert_tokenizer()
                except ValueError as error:
                    self._unreadable = summarize(error)
            return self._vocabulary

    def _convert_tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError("it has no tokenizer.json")
        description = json.loads(self._tokenizer.backend_tokenizer.to_str())
        description |= {"padding": None, "truncation": None}
        decoder = description["decoder"] or {}
        if decoder.get("type") == "Metaspace":  # This is SentencePiece without tokens for bytes.
            space = {
                "type": "Replace",
                "pattern": {"String": decoder["replacement"]},
                "content": " ",
            }
            steps = [space, {"type": "ByteFallback"}]
            description["decoder"] = {"type": "Sequence", "decoders": steps}
        size = max(self._vocab_size, len(self._tokenizer))
        return LLTokenizer(json.dumps(description), size, self._end_tokens or None)


def _digest(grammar: str) -> bytes:
    return hashlib.sha256(grammar.encode()).digest()


_remembering_trials = cached(LRUCache(_REMEMBERED_GRAMMARS), key=_digest, lock=threading.Lock())


@_remembering_trials
def _excess_in_trial(grammar: str) -> str | None:
    """Returns the limit that compiling a grammar passes, if there is one."""
    with _TRIAL_SLOTS:
        return _run_trial(grammar)


@_remembering_trials  # A batch's requests share a grammar, which is tried while most of them wait.
def _run_trial(grammar: str) -> str | None:
    import llguidance

    library_folder = Path(llguidance.__file__).parents[1]
    command = [sys.executable, "-I", "-S", grammar_trial.__file__, str(library_folder)]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, check=False)
    excesses = {
        0: None,
        -signal.SIGPROF: f"takes over {grammar_trial.MAX_SECONDS} s",
        -signal.SIGABRT: f"takes over {grammar_trial.MAX_BYTES // 2**20} MiB",
        -signal.SIGSEGV: "follows too long a chain of references or keys",
    }
    if trial.returncode not in excesses:
        cause = trial.stderr.decode(errors="replace").strip()[-200:] or trial.returncode
        raise OmniError(f"The process that checks a grammar failed ({cause}). Try again.")
    return excesses[trial.returncode]


def _unsupported(message: str) -> InputError:
    """Words llguidance's error for a client, who has seen neither the grammar nor its options."""
    # The lines that quote the grammar begin with their numbers.
    cause = re.split(r"\n *\d+ \|", _ERROR_PLACE.sub("", message))[0]
    cause = " ".join(cause.partition("while processing")[0].split())
    return InputError(f"The schema is unsupported or too large ({cause:.300}). Simplify it.")
