"""Prometheus's metrics. Labels come from routes and stages, never from a client."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from omni_core.api import Audio, Chunk, Platform, Text
from omni_core.runtime.pipeline import Pipeline

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600, 1800)
_STAGE = ("stage", "kind")


class Metrics(Collector):
    def __init__(self, pipeline: Pipeline, platform: Platform) -> None:
        self._pipeline, self._platform = pipeline, platform
        self.backlogs: dict[int, Callable[[], int]] = {}
        """By stage, counts the stored jobs that have yet to enter its queue."""
        self.registry = registry = CollectorRegistry()

        def times(name: str, summary: str, *labels: str) -> Histogram:
            name = f"omni_{name}_seconds"
            return Histogram(name, summary, labels, registry=registry, buckets=_SECONDS)

        self._requests = Counter(
            "omni_requests", "Requests that have ended.", ("route", "status"), registry=registry
        )
        self._durations = times("request", "From a request's arrival to its end.", "route")
        self._firsts = {
            Text: times("first_token", "To a request's first text, with its wait in the queue."),
            Audio: times("first_audio", "To a request's first sound, with its wait in the queue."),
        }
        stages = times("stage", "A request's time in a stage, without its wait.", *_STAGE)
        for stage_id, pool in pipeline.pools.items():
            pool.on_served = stages.labels(stage_id, pool.config.kind).observe
        ProcessCollector(registry=registry)
        registry.register(self)

    def ended(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._durations.labels(route).observe(seconds)

    def first(self, chunk: Chunk, seconds: float) -> None:
        if histogram := self._firsts.get(type(chunk)):
            histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        def gauge(name: str, summary: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"omni_{name}", summary, labels=labels)

        queued = gauge("queue_depth", "Requests that wait for a stage.", *_STAGE)
        running = gauge("running_requests", "Requests in a stage.", *_STAGE)
        healthy = gauge("stage_healthy", "1 while a stage takes requests.", *_STAGE)
        restarts = CounterMetricFamily("omni_stage_restarts", "Of its replicas.", labels=_STAGE)
        memory = gauge("memory_bytes", "Resident host memory.", "process")
        processes = {psutil.Process().pid: "server"}
        for stage in self._pipeline.status()["stages"]:
            labels = str(stage["stage_id"]), str(stage["kind"])
            load = sum(replica["load"] for replica in stage["replicas"])
            backlog = self.backlogs.get(stage["stage_id"], int)()
            queued.add_metric(labels, max(stage["requests"] - load, 0) + backlog)
            running.add_metric(labels, load)
            healthy.add_metric(labels, stage["healthy"])
            restarts.add_metric(labels, sum(replica["restarts"] for replica in stage["replicas"]))
            for index, replica in enumerate(stage["replicas"]):
                if "node" not in replica:  # An actor's number may mean another process here.
                    processes.setdefault(replica["pid"], f"stage {labels[0]} replica {index}")
        for pid, name in processes.items():
            with suppress(psutil.Error):  # It has just died.
                if pid:
                    memory.add_metric([name], psutil.Process(pid).memory_info().rss)
        yield from (queued, running, healthy, restarts, memory)
        # Asking would start the device in a process that has no use for it.
        if any(stage.in_process for stage in self._pipeline.deployment.stages):
            device = gauge("device_memory_bytes", "Of the server's own device.", "state")
            for state, count in zip(("free", "total"), self._platform.memory(), strict=True):
                device.add_metric([state], count)
            yield device
