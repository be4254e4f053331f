"""Scores a transcript against what a recording is known to say, and when."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from omni_core.bench.speech.narrator import TimedWord
from omni_core.bench.suite import Result

_SPELLINGS = ("openai/whisper-tiny", "normalizer.json")


def word_errors(known_text: str, transcript: str) -> Result:
    """Returns the word error rate and its counts, after Whisper's own English normaliser."""
    import jiwer

    normalize = _english_normalizer()
    counts = jiwer.process_words(normalize(known_text), normalize(transcript))
    return {
        "word_error_rate": counts.wer,
        "words": counts.hits + counts.substitutions + counts.deletions,
        "word_errors": counts.substitutions + counts.deletions + counts.insertions,
        "substitutions": counts.substitutions,
        "deletions": counts.deletions,
        "insertions": counts.insertions,
    }


def time_errors(known: Sequence[TimedWord], heard: Sequence[TimedWord]) -> Result:
    """Returns how many words were heard correctly, and how far off their starts and ends are."""
    import jiwer

    (alignment,) = jiwer.process_words(_spelled(known), _spelled(heard)).alignments
    pairs: list[tuple[TimedWord, TimedWord]] = []
    for stretch in alignment:
        if stretch.type == "equal":
            expected = known[stretch.ref_start_idx : stretch.ref_end_idx]
            pairs += zip(expected, heard[stretch.hyp_start_idx : stretch.hyp_end_idx], strict=True)
    if not pairs:
        return {"timed_words": 0}
    return {
        "timed_words": len(pairs),
        "start_error_s": _summary([given.start - true.start for true, given in pairs]),
        "end_error_s": _summary([given.end - true.end for true, given in pairs]),
    }


def _summary(errors: list[float]) -> dict[str, float]:
    """Returns the errors' sizes, and their signed median, which is negative for early times."""
    median, p90 = np.percentile(np.abs(errors), [50, 90]).tolist()
    return {"median": median, "p90": p90, "bias": float(np.median(errors))}


def _spelled(words: Sequence[TimedWord]) -> str:
    """Returns exactly one token for each word, which the normaliser would split or join."""
    return " ".join(re.sub(r"\W", "", word.text.lower()) or "_" for word in words)


@cache
def _english_normalizer() -> Callable[[str], str]:
    from huggingface_hub import hf_hub_download
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    spellings = json.loads(Path(hf_hub_download(*_SPELLINGS)).read_bytes())
    normalizer: Callable[[str], str] = EnglishTextNormalizer(spellings)
    return normalizer
