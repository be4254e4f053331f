"""Counts a model's calls by kernel."""

from collections import Counter

from omni_core.integrations.explain import routes


def calls_besides_linear(model):
    """Leaves out the linear layers, whose kernel depends on their size and on the processor."""
    calls = Counter()
    for route, count in routes(model).items():
        if count and not route.operator.startswith("linear"):
            calls[route.kernel or "not routed"] += count
    return calls
