"""Checks that one opened stage keeps the promises of `omni_core.api.Stage`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from omni_core.api import Chunk, InputError, Request, Stage, Text
from omni_core.options.checks import clean_options
from omni_core.testing.outputs import output_difference
from omni_core.testing.subject import UnavailableError, expect, failing_as

_UNKNOWN_OPTION = "no_such_option"


class _CancelledByCheckError(Exception):
    pass


def check_stage(
    stage: Stage, request: Request, tolerance: float, is_only_stage: bool = True
) -> list[Chunk]:
    """Checks a stage on a request for one sample, and returns what the stage emitted for it.

    `tolerance` is the relative error allowed between two runs from one seed, since batching and
    caching change how numbers round.
    """
    if stage.full_duplex:
        raise UnavailableError("conformance has no live session for a full-duplex stage")
    with failing_as("its declarations"):
        _check_declarations(stage)
    with failing_as("a good request"):
        stage.check(_before_upstream(request))
        output = run_stage(stage, request)
        _check_output(stage, request, output)
    with failing_as("the same seed again"):
        _expect_same(run_stage(stage, request), output, tolerance)
    if is_only_stage:  # A pipeline of several stages sends each sample as a request of its own.
        with failing_as("two samples"):
            _check_two_samples(stage, request, output, tolerance)
    with failing_as("a bad option"):
        _check_bad_options(stage, _before_upstream(request))
    with failing_as("cancellation"):
        _check_cancellation(stage, request, output, tolerance)
    if stage.concurrency > 1:
        with failing_as("two requests at once"), ThreadPoolExecutor(2) as threads:
            for concurrent_output in threads.map(run_stage, [stage] * 2, [request] * 2):
                _expect_same(concurrent_output, output, tolerance)
    with failing_as("its reports"):
        _check_reports(stage)
    return output


def run_stage(stage: Stage, request: Request) -> list[Chunk]:
    """Runs a request, and returns everything that the stage emitted."""
    chunks: list[Chunk] = []
    stage.run(_with_fresh_upstream(request), chunks.append)
    return chunks


def _before_upstream(request: Request) -> Request:
    """Returns the request as `check` sees it, before the earlier stages have made anything."""
    return request if request.upstream is None else replace(request, upstream=())


def _with_fresh_upstream(request: Request) -> Request:
    """Returns the request with an upstream that can be read only once, like a live one."""
    if request.upstream is None:
        return request
    return replace(request, upstream=iter(request.upstream))


def _expect_same(actual: Sequence[Chunk], expected: Sequence[Chunk], tolerance: float) -> None:
    fault = output_difference(actual, expected, tolerance)
    expect(fault is None, str(fault))


def _check_declarations(stage: Stage) -> None:
    expect(isinstance(stage.takes, tuple), "`takes` is not a tuple")
    for chunk_type in (stage.makes, *stage.takes):
        is_chunk_type = isinstance(chunk_type, type) and issubclass(chunk_type, Chunk)
        expect(is_chunk_type, f"it makes or takes {chunk_type!r}, which is no kind of Chunk")
    expect(not isinstance(stage.options, str), "`options` is one string, not a collection of names")
    expect(stage.concurrency >= 1, f"its concurrency is {stage.concurrency}")


def _check_output(stage: Stage, request: Request, chunks: Sequence[Chunk]) -> None:
    for chunk in chunks:
        expect(isinstance(chunk, Chunk), f"it emitted {chunk!r:.60}, which is not a Chunk")
    main_chunks = [chunk for chunk in chunks if isinstance(chunk, stage.makes)]
    kinds = {type(chunk).__name__ for chunk in chunks if type(chunk) is not Chunk}
    emitted = ", ".join(sorted(kinds)) or "nothing"
    expect(main_chunks, f"it declares that it makes {stage.makes.__name__}, but emitted {emitted}")
    last_by_sample = {chunk.sample: chunk for chunk in main_chunks if hasattr(chunk, "sample")}
    samples = sorted(last_by_sample)
    expect(samples in ([], list(range(request.n))), f"for n={request.n} it made samples {samples}")
    for chunk in last_by_sample.values():
        if isinstance(chunk, Text):
            expect(chunk.finish_reason, "the last piece of its text has no finish_reason")


def _check_two_samples(
    stage: Stage, request: Request, first_alone: Sequence[Chunk], tolerance: float
) -> None:
    """Checks that sample i is what a request for one sample makes from `seed + i`."""
    pair = replace(request, n=2)
    try:
        stage.check(pair)
    except InputError:
        return  # A stage may make only one sample at a time, if it says so.
    together = run_stage(stage, pair)
    _check_output(stage, pair, together)
    second_alone = run_stage(stage, replace(request, seed=request.seed + 1))
    for sample, alone in enumerate((first_alone, second_alone)):
        expected = [_as_sample(chunk, sample) for chunk in alone if hasattr(chunk, "sample")]
        actual = [chunk for chunk in together if getattr(chunk, "sample", None) == sample]
        with failing_as(f"sample {sample} is not what seed + {sample} gives alone"):
            _expect_same(actual, expected, tolerance)


def _as_sample(chunk: Chunk, sample: int) -> Chunk:
    return replace(chunk, sample=sample)  # type: ignore[call-arg]


def _check_bad_options(stage: Stage, request: Request) -> None:
    """Checks that each of the stage's options is refused if its value is meaningless.

    A stage that lists no options is tried with an unknown one instead. The runtime gives such a
    stage every option, and refuses unknown ones only on behalf of a stage that lists its own.
    """
    names = [_UNKNOWN_OPTION] if stage.options is None else sorted(stage.options)
    for name in names:
        with failing_as(f"`{name}`"):
            options = {**request.options, name: object()}
            try:
                if stage.options_model is None:  # It may rely on the checks of common options.
                    options = clean_options(options)
                stage.check(replace(request, options=options))
            except InputError:
                continue
            raise AssertionError("`check` accepted a meaningless value")


def _check_cancellation(
    stage: Stage, request: Request, output: Sequence[Chunk], tolerance: float
) -> None:
    for chunks_allowed in sorted({0, len(output) // 2}):
        chunks_after = _cancel_after(stage, request, chunks_allowed)
        expect(not chunks_after, "it went on emitting after `emit` had raised")
    expect(stage.failure() is None, f"it then failed: {stage.failure()}")
    with failing_as("the next request"):
        _expect_same(run_stage(stage, request), output, tolerance)


def _cancel_after(stage: Stage, request: Request, chunks_allowed: int) -> list[Chunk]:
    """Cancels a run as the runtime does, and returns whatever the stage emitted afterwards."""
    chunks: list[Chunk] = []

    def emit(chunk: Chunk) -> None:
        chunks.append(chunk)
        if len(chunks) > chunks_allowed:
            raise _CancelledByCheckError

    with suppress(_CancelledByCheckError):
        stage.run(_with_fresh_upstream(request), emit)
    return chunks[chunks_allowed + 1 :]


def _check_reports(stage: Stage) -> None:
    expect(stage.failure() is None, f"it reports a failure: {stage.failure()}")
    expect(isinstance(stage.effective(), Mapping), "`effective` did not return a mapping")
    lines = stage.explain()
    are_lines = not isinstance(lines, str) and all(isinstance(line, str) for line in lines)
    expect(are_lines, "`explain` did not return a sequence of lines")
