"""Times the voice-chat recipe from the end of a question to its first sound, with and without int8.

It runs as a user has it, with the prefix cache on. No process hears a question twice, so the cache
can hold only what the questions share, which is the system prompt.
"""

import re
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from omni_core.api import Audio, OmniError, Transcript
from omni_core.bench.race import time_in_turn
from omni_core.bench.speech.recordings import spoken_sentences
from omni_core.bench.suite import Result, SuiteRun
from omni_core.bench.tables import Columns, format_table
from omni_core.bench.worker import Run
from omni_core.runtime.omni import Omni

WARM_UP_QUESTION = "Hello, are you ready to begin?"
QUESTIONS = (
    "Can you tell me how a rainbow forms?",
    "What is the capital of Australia?",
    "How long should I boil an egg?",
    "Why do cats sleep so much?",
    "Which planet is closest to the sun?",
    "I have a headache, so what should I do?",
    "Who painted the ceiling of the famous chapel in Rome?",
    "Is it safe to drink water from a river?",
    "Where do penguins live?",
)

# whisper-tiny misses a word now and then, but a broken one would miss most of them.
_MAX_SHARE_MISHEARD = 0.5
_SETTLE_SECONDS = 0.5


def measure(run: SuiteRun, questions: Sequence[str] = QUESTIONS) -> Result:
    """Returns the times to the first sound. Each round puts every question to new processes."""
    recordings = spoken_sentences([WARM_UP_QUESTION, *questions])
    contenders = {
        "omni": partial(_load, recordings, run.platform, None),
        "omni int8": partial(_load, recordings, run.platform, "int8"),
    }
    answers: dict[str, list[Result]] = {name: [] for name in contenders}
    rounds = run.rounds or 1
    for _ in range(rounds):
        runs = time_in_turn(contenders, run.threads, len(questions), _SETTLE_SECONDS)
        for name, new_answers in runs.items():
            answers[name] += new_answers
    rows = {name: _summary(answers[name], list(questions) * rounds) for name in contenders}
    # A result's verdict goes by the row "omni", and here both rows are omni's.
    rows["omni"]["error"] = max(row["missed_words"] / row["words"] for row in rows.values())
    return {
        "title": f"voice-chat, from the end of each of {len(questions)} questions to a sound",
        "questions": list(questions),
        "contenders": rows,
        "max_error": _MAX_SHARE_MISHEARD,
    }


def table(result: Result) -> str:
    """Formats the result of `measure`."""
    columns: Columns = {
        "median": lambda row: f"{row['median_s']:.2f} s",
        "least": lambda row: f"{min(row['times_s']):.2f} s",
        "most": lambda row: f"{max(row['times_s']):.2f} s",
        "first sound lasts": lambda row: f"{row['first_sound_lasts_s']:.1f} s",
        "words misheard": lambda row: f"{row['missed_words']} in {row['words']}",
    }
    return format_table(result["title"], result["contenders"], columns)


def _load(recordings: Sequence[Path], platform: str, quantization: str | None) -> Run:
    """Loads the recipe. Each run asks the next question, and stops at the first sound."""
    omni = Omni("voice-chat", platform=platform, quantization=quantization)
    remaining = iter(recordings)

    def run() -> Result:
        heard = ""
        started = time.perf_counter()
        for chunk in omni.stream(input=next(remaining), seed=0):
            if isinstance(chunk, Transcript):
                heard += chunk.text
            elif isinstance(chunk, Audio):
                seconds = time.perf_counter() - started
                duration = chunk.waveform.shape[1] / chunk.sample_rate
                # Dropping the stream cancels the rest of the answer.
                return {"seconds": seconds, "duration": duration, "heard": heard}
        raise OmniError(f"voice-chat made no sound in answer to {heard!r}.")

    return run


def _summary(answers: list[Result], questions: Sequence[str]) -> Result:
    times = [answer["seconds"] for answer in answers]
    heard = [answer["heard"] for answer in answers]
    missed = [
        _words(question) - _words(transcript)
        for question, transcript in zip(questions, heard, strict=True)
    ]
    return {
        "median_s": statistics.median(times),
        "times_s": times,
        "first_sound_lasts_s": statistics.median(answer["duration"] for answer in answers),
        "heard": heard,
        "words": _words(" ".join(questions)).total(),
        "missed_words": sum(words.total() for words in missed),
    }


def _words(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))
