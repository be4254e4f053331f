"""A diffusion stage for a device that cannot hold a batch of samples."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from omni_core.api import Chunk, Progress, Request, StageSetup, StageWrapper


class OneSampleAtATime(StageWrapper):
    """Runs omni's own stage once for each sample, so that memory does not grow with `n`."""

    def __init__(self, setup: StageSetup) -> None:
        assert setup.stock is not None  # It is None only for a kind that omni has no stage for.
        super().__init__(setup.stock())
        self.samples_made = 0

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        def emit_for(sample: int, chunk: Chunk) -> None:
            """Gives a chunk of one sample's run its place in the whole request."""
            if isinstance(chunk, Progress):
                steps_before = sample * chunk.total
                chunk = replace(
                    chunk, step=steps_before + chunk.step, total=request.n * chunk.total
                )
            elif hasattr(chunk, "sample"):
                chunk = replace(chunk, sample=sample)  # type: ignore[call-arg]
            emit(chunk)

        for sample in range(request.n):
            # Sample i always draws from seed + i, so each picture is the one that a batch gives.
            alone = replace(request, n=1, seed=request.seed + sample)
            self.inner.run(alone, partial(emit_for, sample))
            self.samples_made += 1

    def explain(self) -> Sequence[str]:
        return [f"Samples made one at a time: {self.samples_made}", *self.inner.explain()]
