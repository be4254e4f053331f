"""Defines the suites in which omni and faster-whisper transcribe the same recordings in turn."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import product

from omni_core.bench.speech import faster_whisper_peer
from omni_core.bench.speech.contenders import (
    Contender,
    SpeechSession,
    SpeechSetup,
    faster_whisper,
    omni,
)
from omni_core.bench.speech.recordings import Recording, recording
from omni_core.bench.speech.scoring import time_errors, word_errors
from omni_core.bench.suite import Result, Suite, SuiteRun, summarize_times
from omni_core.bench.tables import Columns, format_table, mebibytes, speed_column
from omni_core.bench.worker import Worker, time_workers
from omni_core.plugin import Host, OmniError

_DISTRIBUTIONS = ("faster-whisper", "ctranslate2", "jiwer", "piper-tts")
_WARM_UP_SECONDS = 9
_SETTLE_SECONDS = 0.2
# Two correct engines differ by a few words, and a broken one by far more than this.
_MAX_EXCESS_ERROR_RATE = 0.1

_PEER_WITH_WORD_TIMES: Mapping[str, Contender] = {
    "faster-whisper, word times": partial(faster_whisper, vad_filter=True, word_timestamps=True)
}
"""It does the work that omni does by default."""


@dataclass(frozen=True, kw_only=True)
class SpeechComparison:
    """A SpeechComparison gives one result for each precision, beam size and level of noise."""

    seconds: int
    """The length of the recording."""
    peers: Mapping[str, Contender]
    rounds: int = 1
    precisions: Sequence[str] = ("float32", "int8")
    beam_sizes: Sequence[int] = (1,)
    snrs_db: Sequence[int | None] = (None,)
    """The signal-to-noise ratios, where None is the clean recording."""
    is_timed: bool = True
    measures_memory: bool = False

    def suite(self, model: str) -> Suite:
        """Returns the suite that makes this comparison on one Whisper checkpoint."""
        return Suite(run=partial(self._run, model), table=_table, fault=_fault)

    def _run(self, model: str, run: SuiteRun) -> Iterator[Result]:
        versions = _require_libraries()
        for precision, beam_size, snr_db in product(self.precisions, self.beam_sizes, self.snrs_db):
            faster_whisper_peer.converted(model, precision)  # Here, its memory is not the peer's.
            setup = SpeechSetup(model, precision, beam_size, run.platform, run.threads)
            rows = self._measure(setup, recording(self.seconds, snr_db), run.rounds or self.rounds)
            noise = "clean" if snr_db is None else f"in pink noise at an SNR of {snr_db} dB"
            title = f"{model}, {precision}, beam size {beam_size}, {self.seconds} s, {noise}"
            yield {"title": title, "contenders": rows, "versions": versions}

    def _measure(self, setup: SpeechSetup, speech: Recording, rounds: int) -> dict[str, Result]:
        warm_up = recording(_WARM_UP_SECONDS)
        with ExitStack() as stack:
            workers = {}
            for name, contender in {**self.peers, "omni": omni}.items():
                session = SpeechSession(contender, setup, speech.path, warm_up.path)
                if self.measures_memory:
                    session.imports = _modules_imported_by(session)
                workers[name] = stack.enter_context(closing(Worker(session)))
                workers[name].ask("start")
                if self.is_timed:
                    workers[name].ask("warm_up")
            runs = time_workers(workers, rounds, _SETTLE_SECONDS)
            rows = {name: _scores(speech, runs[name]) for name in workers}
            for name, worker in workers.items():
                if self.is_timed:
                    rows[name] |= summarize_times([run["seconds"] for run in runs[name]])
                if self.measures_memory:
                    rows[name]["memory_bytes"] = worker.ask("memory")
        return rows


def _require_libraries() -> dict[str, str | None]:
    """Returns the versions of the libraries that the suites need, and refuses if one is missing."""
    versions = {distribution: Host().version(distribution) for distribution in _DISTRIBUTIONS}
    missing = [distribution for distribution, version in versions.items() if not version]
    if missing:
        raise OmniError(f"This suite needs {', '.join(missing)}. Run `uv sync --group bench`.")
    return versions


def _modules_imported_by(session: SpeechSession) -> list[str]:
    """Rehearses a session in another process, since both engines import much only as they run."""
    with closing(Worker(session)) as worker:
        worker.ask("start")
        worker.ask("warm_up")
        modules: list[str] = worker.ask("modules")
    return modules


def _scores(speech: Recording, runs: list[Result]) -> Result:
    """Scores a contender's worst round, so that no wrong answer hides behind the others."""
    scored = [(word_errors(speech.text, run["text"]), run) for run in runs]
    errors, worst = max(scored, key=lambda pair: pair[0]["word_errors"])
    return errors | time_errors(speech.words, worst["words"]) | {"text": worst["text"]}


def _fault(key: str, result: Result) -> str | None:
    rates = {name: row["word_error_rate"] for name, row in result["contenders"].items()}
    excess = rates.pop("omni") - min(rates.values())
    if excess <= _MAX_EXCESS_ERROR_RATE:
        return None
    return (
        f"omni's word error rate on {key} is {excess * 100:.0f} points above faster-whisper's, so "
        "the result is void."
    )


def _table(result: Result) -> str:
    rows = result["contenders"]
    columns = dict(_speed_columns(result)) if "median_s" in rows["omni"] else {}
    if "memory_bytes" in rows["omni"]:
        columns["memory"] = lambda row: mebibytes(row["memory_bytes"])
    columns["WER"] = lambda row: f"{row['word_error_rate']:.1%}"
    columns["errors"] = lambda row: f"{row['word_errors']} in {row['words']}"
    columns["word starts"] = partial(_time_error_cell, "start_error_s")
    columns["word ends"] = partial(_time_error_cell, "end_error_s")
    notes = ["Word starts and ends: the median error, and the 90th percentile."]
    return format_table(result["title"], rows, columns, notes)


def _speed_columns(result: Result) -> Columns:
    columns = {"median": lambda row: f"{row['median_s']:.2f} s"}
    if len(result["contenders"]["omni"]["times_s"]) > 1:
        columns["spread"] = lambda row: f"{row['spread']:.0%}"
    return {**columns, **speed_column(result)}


def _time_error_cell(name: str, row: Result) -> str:
    return "{median:.2f} s, {p90:.2f} s".format_map(row[name]) if name in row else "none"


SHORT = SpeechComparison(
    seconds=22,  # The speech runs for 20 of them.
    peers={"faster-whisper": faster_whisper, **_PEER_WITH_WORD_TIMES},
    rounds=5,
    beam_sizes=(1, 5),
)
LONG = SpeechComparison(
    seconds=600,
    peers={"faster-whisper, batched": partial(faster_whisper, batched=True)},
    measures_memory=True,
)
ACCURACY = SpeechComparison(
    seconds=180, peers=_PEER_WITH_WORD_TIMES, snrs_db=(None, 5), is_timed=False
)

_BASE, _SMALL = "openai/whisper-base", "openai/whisper-small"
SHORT_BASE, SHORT_SMALL = SHORT.suite(_BASE), SHORT.suite(_SMALL)
LONG_BASE, LONG_SMALL = LONG.suite(_BASE), LONG.suite(_SMALL)
ACCURACY_BASE, ACCURACY_SMALL = ACCURACY.suite(_BASE), ACCURACY.suite(_SMALL)
