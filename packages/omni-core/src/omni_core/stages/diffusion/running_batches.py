"""Decides which of the batches that are under way takes the next step, and who may join them."""

from collections.abc import Callable, Sequence
from functools import cache, partial

from omni_core.api import Chunk, Cores
from omni_core.api.cores import release_thread_pool
from omni_core.stages.diffusion.batch_thread import BatchThread
from omni_core.stages.diffusion.batching import BatchMember, Company, JoinTerms, samples_in
from omni_core.stages.diffusion.denoiser_calls import DenoiserCall

_MOST_OVERTAKERS = 3
"""A paused batch keeps its latents, for which the memory plan has only its margin."""
_MOST_TURNS_MISSED = 4
"""After this many turns in a row for others, the oldest batch has one."""
_MUCH_LONGER = 4
"""A batch with this many times the steps of another may slow it only a little."""


class RunningBatches:
    """RunningBatches are the batches that are under way on one model. Only one computes at a time.

    The one with the least work left goes first, and takes along those that can share its call of
    the denoiser. So a short request overtakes a long one, and equal ones finish in their order.
    """

    def __init__(
        self,
        terms: JoinTerms | None,
        serve: Callable[[Sequence[BatchMember], Company], None],
        has_joiners: Callable[["RunningBatches"], bool],
        cores: Cores,
    ) -> None:
        """`terms` are the first batch's, and `serve` runs one batch to its end."""
        self.has_lost_first = False
        """Whether the batch that the others joined has ended."""
        self._terms = terms
        self._capacity: Callable[[], int] = cache(terms.capacity) if terms else lambda: 1
        self._serve = serve
        self._has_joiners = has_joiners
        self._cores = cores
        self._batches: list[_RunningBatch] = []
        self._turns_missed = 0

    def __len__(self) -> int:
        return len(self._batches)

    def admits(self, members: Sequence[BatchMember]) -> bool:
        """Returns whether these requests would gain by starting now, as one batch."""
        terms = members[0].join_terms
        if terms is None or self._terms is None or terms.key != self._terms.key:
            return False
        samples = samples_in(members)
        if samples + sum(batch.samples for batch in self._batches) <= self._capacity():
            return True
        is_shortest = all(terms.steps * samples < batch.work_left for batch in self._batches)
        return is_shortest and len(self) < self._capacity() + _MOST_OVERTAKERS

    def start(self, members: list[BatchMember], thread: BatchThread) -> None:
        """Runs a new batch up to its first step. If it stays alone, it runs to its end."""
        batch = _RunningBatch(members, thread, self)
        self._batches.append(batch)
        thread.start(partial(self._run, batch))
        self._remove_if_ended(batch)

    def step(self) -> None:
        """Gives the next batch its turn, together with any that share its call."""
        leader = self._next_leader()
        companions = self._companions_of(leader)
        if leader.call is not None:
            leader.call.companions = [batch.call for batch in companions if batch.call]
        turn = [leader, *companions]
        self._turns_missed = 0 if self._batches[0] in turn else self._turns_missed + 1
        for batch in turn:
            batch.thread.resume()
            self._remove_if_ended(batch)

    def fail(self, error: Exception) -> None:
        """Ends every batch that is under way, and gives its requests this error."""
        for batch in list(self._batches):
            for member in batch.members:
                member.error = member.error or error
            while not batch.thread.is_idle:
                batch.thread.resume()
            self._remove_if_ended(batch)

    def pause(self, batch: "_RunningBatch", call: DenoiserCall | None) -> None:
        """Holds a batch's thread until its next turn, unless no other batch wants one."""
        if len(self) == 1 and not self._has_joiners(self):
            return
        batch.call = call
        release_thread_pool()
        with self._cores.aside():
            batch.thread.pause()
        batch.call = None
        batch.has_paused = True

    def _run(self, batch: "_RunningBatch") -> None:
        try:
            with self._cores.turn(), batch.members[0].thread_state.applied():
                self._serve(batch.members, batch)
        except Exception as error:  # The caller's own thread settings may fail to apply.
            for member in batch.members:
                member.error = member.error or error
        if batch.has_paused or len(self) > 1:  # Another thread is to compute next.
            release_thread_pool()
        self._cores.rest()

    def _remove_if_ended(self, batch: "_RunningBatch") -> None:
        if not batch.thread.is_idle:
            return
        self.has_lost_first = self.has_lost_first or batch is self._batches[0]
        self._batches.remove(batch)
        while batch.members:  # They are popped, so that nothing here keeps a request.
            batch.members.pop().done.set()

    def _next_leader(self) -> "_RunningBatch":
        for batch in self._batches:
            if batch.is_cancelled():  # Its turn only ends it.
                return batch
        if self._turns_missed >= _MOST_TURNS_MISSED:
            return self._batches[0]
        return min(self._batches, key=lambda batch: batch.work_left)

    def _companions_of(self, leader: "_RunningBatch") -> list["_RunningBatch"]:
        """Returns the batches whose calls the leader makes with its own."""
        companions = []
        samples = leader.samples
        for other in self._batches:
            if other is leader or not (leader.call and other.call):
                continue
            room = self._capacity()
            if other.steps >= _MUCH_LONGER * leader.steps:
                room = min(room, 2 * leader.samples)
            if samples + other.samples <= room and leader.call.can_merge_with(other.call):
                companions.append(other)
                samples += other.samples
        return companions


class _RunningBatch(Company):
    """A _RunningBatch is a batch that has started, on a thread of its own."""

    def __init__(
        self, members: list[BatchMember], thread: BatchThread, everyone: RunningBatches
    ) -> None:
        self.members = members
        self.thread = thread
        self.samples = samples_in(members)
        self.call: DenoiserCall | None = None
        """The call of the denoiser at which it has paused, if it paused at one."""
        self.has_paused = False
        self._everyone = everyone

    @property
    def steps(self) -> float:
        """How many steps it has in all. A batch pauses only after it has reported that."""
        return max(member.progress.total for member in self.members)

    @property
    def work_left(self) -> float:
        """The steps that it has yet to take, times its samples."""
        steps_taken = max(member.progress.step for member in self.members)
        return (self.steps - steps_taken) * self.samples

    def is_alone(self) -> bool:
        return len(self._everyone) == 1

    def pause(self, call: DenoiserCall | None = None) -> None:
        self._everyone.pause(self, call)

    def is_cancelled(self) -> bool:
        """Returns whether none of its requests wants its output any more."""
        return all(member.error is not None or _is_cancelled(member) for member in self.members)


def _is_cancelled(member: BatchMember) -> bool:
    try:
        member.emit(Chunk())
    except BaseException:
        return True
    return False
