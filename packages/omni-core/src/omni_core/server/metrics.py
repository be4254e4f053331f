"""Keeps the server's Prometheus metrics. Labels come from routes and stages, never a client."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core.api import Audio, Chunk, Text
from omni_core.runtime.pipeline import Pipeline
from omni_core.runtime.sleep_gate import SleepState

_BUCKET_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600, 1800)
_STAGE_LABELS = ("stage", "kind")

_StageStatus = Mapping[str, Any]


class Metrics(Collector):
    """Metrics records requests as they end, and reads the stages' state when it is scraped."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.backlogs: dict[int, Callable[[], int]] = {}
        """By stage id, a function that counts the stored jobs that have yet to enter its queue."""
        self.registry = CollectorRegistry()
        self._pipeline = pipeline
        self._requests = Counter(
            "omni_requests",
            "Requests that have ended.",
            ("route", "status"),
            registry=self.registry,
        )
        self._durations = self._histogram(
            "request", "From a request's arrival to its end.", "route"
        )
        self._time_to_first = {
            Text: self._histogram(
                "first_token", "To a request's first text, with its wait in the queue."
            ),
            Audio: self._histogram(
                "first_audio", "To a request's first sound, with its wait in the queue."
            ),
        }
        stage_durations = self._histogram(
            "stage", "A request's time in a stage, without its wait.", *_STAGE_LABELS
        )
        for stage_id, pool in pipeline.pools.items():
            pool.on_served = stage_durations.labels(stage_id, pool.config.kind).observe
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe_request(self, route: str, status: int, seconds: float) -> None:
        """Records a request that has ended, with its HTTP status."""
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def observe_first_chunk(self, chunk: Chunk, seconds: float) -> None:
        """Records the time to a request's first text or sound."""
        if histogram := self._time_to_first.get(type(chunk)):
            histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are read at each scrape."""
        stages = self._pipeline.status()["stages"]
        yield from self._stage_metrics(stages)
        yield _host_memory(stages)
        # Asking would start the device in a process that has no use for it.
        if any(stage.in_process for stage in self._pipeline.deployment.stages):
            device = _gauge("device_memory_bytes", "Of the server's own device.", "state")
            free, total = self._pipeline.selector.platform.memory()
            device.add_metric(["free"], free)
            device.add_metric(["total"], total)
            yield device

    def _stage_metrics(self, stages: Sequence[_StageStatus]) -> list[Metric]:
        queued = _gauge("queue_depth", "Requests that wait for a stage.", *_STAGE_LABELS)
        running = _gauge("running_requests", "Requests in a stage.", *_STAGE_LABELS)
        healthy = _gauge("stage_healthy", "0 while a stage is down.", *_STAGE_LABELS)
        asleep = _gauge(
            "stage_asleep", "1 from a call to sleep until it has woken.", *_STAGE_LABELS
        )
        restarts = CounterMetricFamily(
            "omni_stage_restarts", "Of its replicas.", labels=_STAGE_LABELS
        )
        retired = _gauge(
            "kernel_retired",
            "1 for each kernel that failed its first use, and so is no longer used.",
            *_STAGE_LABELS,
            "kernel",
        )
        for stage in stages:
            labels = str(stage["stage_id"]), str(stage["kind"])
            load = sum(replica["load"] for replica in stage["replicas"])
            count_backlog = self.backlogs.get(stage["stage_id"])
            backlog = count_backlog() if count_backlog else 0
            queued.add_metric(labels, max(stage["requests"] - load, 0) + backlog)
            running.add_metric(labels, load)
            healthy.add_metric(labels, stage["healthy"])
            asleep.add_metric(labels, stage["state"] != SleepState.AWAKE)
            restarts.add_metric(labels, sum(replica["restarts"] for replica in stage["replicas"]))
            for kernel in stage["retired_kernels"]:
                retired.add_metric([*labels, kernel], 1)
        return [queued, running, healthy, asleep, restarts, retired]

    def _histogram(self, name: str, summary: str, *labels: str) -> Histogram:
        return Histogram(
            f"omni_{name}_seconds", summary, labels, registry=self.registry, buckets=_BUCKET_SECONDS
        )


def _host_memory(stages: Sequence[_StageStatus]) -> Metric:
    name_by_pid = {psutil.Process().pid: "server"}
    for stage in stages:
        for index, replica in enumerate(stage["replicas"]):
            is_actor = "node" in replica  # An actor's pid may mean another process here.
            if replica["pid"] and not is_actor:
                name_by_pid.setdefault(replica["pid"], f"stage {stage['stage_id']} replica {index}")
    memory = _gauge("memory_bytes", "Resident host memory.", "process")
    for pid, name in name_by_pid.items():
        with suppress(psutil.Error):  # It has just died.
            memory.add_metric([name], psutil.Process(pid).memory_info().rss)
    return memory


def _gauge(name: str, summary: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"omni_{name}", summary, labels=labels)
