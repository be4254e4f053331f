"""Graphs in a group share a stream and a memory pool, and are freed only together."""

import gc
import weakref
from itertools import cycle

import pytest
import torch

from omni_core.api import GraphGroup

pytestmark = pytest.mark.simulated

MIB = 2**20


def test_a_group_holds_as_much_scratch_memory_as_its_largest_graph(simulated):
    x = torch.ones(MIB, dtype=torch.uint8, device=simulated.device)
    group, before = GraphGroup(), simulated.used
    with group.joined():
        graphs = [simulated.platform.capture(lambda: (x + 1).max()) for _ in range(4)]
    assert MIB <= simulated.used - before < 2 * MIB
    for replay, output in graphs:
        replay()
        assert output.item() == 2


def test_no_graph_is_freed_while_another_of_its_stream_lives(simulated, monkeypatch):
    captures, begin_capture = [], torch.sim.graph

    def recording(graph, **options):
        captures.append((weakref.ref(graph), options["stream"]))
        return begin_capture(graph, **options)

    monkeypatch.setattr(torch.sim, "graph", recording)
    # As torch does, this hands out the same few streams again and again.
    monkeypatch.setattr(torch.sim, "Stream", cycle([object(), object()]).__next__)
    capture = simulated.platform.capture
    with GraphGroup().joined():
        capture(lambda: None)
        replay, _ = capture(lambda: None)
    capture(lambda: None)
    capture(lambda: None)
    gc.collect()
    graphs, streams = zip(*captures, strict=True)
    assert [graph() is not None for graph in graphs] == [True, True, False, False]
    assert streams[0] is streams[1]
    assert streams[0] not in streams[2:]
    del replay
    assert graphs[0]() is None
