"""Writes the docs' list of diffusers pipelines from the cases. Run `ci/sweep --page`."""

import inspect
from collections import Counter
from pathlib import Path

import diffusers

from sweep.cases import all_cases

PAGE = Path(__file__).parents[2] / "docs/reference/models/pipelines.md"
_HEAD = """\
# Every diffusers pipeline

<!-- `ci/sweep --page` writes this page from tests/sweep/. -->

diffusers {version} exports {total} pipeline classes. With that version:

| Classes | Verdict |
|---|---|
| {matches} | [match diffusers](#pipelines-that-match) |
| {refused} | [are refused before they run](#pipelines-that-are-refused) |
| {unjudged} | are not judged |

`ci/sweep` builds each class from tiny parts with seeded weights, saves it, and runs it through
`Omni` on a CPU, in float32. A match means that:

- each sample is what diffusers makes from the same seed, to within 1 level of 255 in every pixel,
  and a thousandth of the sound's peak, unless the class's note gives another tolerance;
- this holds for two samples of one request, and for requests with another seed and another prompt
  that arrive while it runs;
- diffusers' result is neither flat nor saturated, and changes with whichever of the seed, the
  prompt and the inputs the class uses, so a dropped one would show;
- the next width that omni accepts is the one that it makes.

That shows that the wiring is right, for one request of each class. It says nothing about quality,
or about speed and memory at full size. A few classes that always work at a large size are given a
smaller one, on both sides. A class that needs another package is refused only until you install
that package, and has not been compared.

Some pipelines ignore their `generator` for part of their randomness. To get omni's result from
diffusers, call `torch.manual_seed(seed)` as well.
"""
_AS_AN_OBJECT = "Its folder does not load in diffusers. Build it, and give it to `Omni`."


def exported_names():
    """Returns diffusers' pipeline classes, and its placeholders for those that lack a package."""
    bases = (diffusers.DiffusionPipeline, diffusers.ModularPipeline)
    names = set()
    for name in dir(diffusers):
        value = getattr(diffusers, name)
        is_placeholder = isinstance(value, diffusers.utils.DummyObject) and name.endswith(
            "Pipeline"
        )
        if is_placeholder or (inspect.isclass(value) and issubclass(value, bases)):
            names.add(name)
    return names - {base.__name__ for base in bases}


def page():
    """Returns the page's text."""
    rows = {"matches": [], "refused": [], "unjudged": []}
    for case in all_cases():
        if case.refused:
            reason = f"It {case.refused.removeprefix('it ')}."
            rows["refused"].append((case.name, f"{reason} {case.note}".strip()))
        elif case.stock_fails:
            reason = f"diffusers itself fails: `{case.stock_fails.replace('`', '')}`. {case.note}"
            rows["unjudged"].append((case.name, reason.strip()))
        else:
            rows["matches"].append((case.name, _notes_of(case)))
    counts = Counter({verdict: len(rows[verdict]) for verdict in rows})
    sections = [
        _HEAD.format(version=diffusers.__version__, total=counts.total(), **counts),
        _section("Pipelines that match", "Notes", rows["matches"]),
        _section("Pipelines that are refused", "Why", rows["refused"]),
    ]
    if rows["unjudged"]:
        sections.append(_section("Pipelines that are not judged", "Why", rows["unjudged"]))
    return "\n".join(sections)


def _notes_of(case):
    notes = [case.note, case.unloadable and _AS_AN_OBJECT]
    if case.tolerance != 1:
        notes.append(f"Its tolerance is {case.tolerance}.")
    return " ".join(filter(None, notes))


def _section(title, column, rows):
    lines = [f"| `{name}` | {text} |".replace("|  |", "| |") for name, text in sorted(rows)]
    return "\n".join([f"## {title}", "", f"| Class | {column} |", "|---|---|", *lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page())
