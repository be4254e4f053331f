"""Prepares a text stage that has several ranks: checks, counts and loads each one's share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omni_core.config.deploy.devices import devices_per_replica
from omni_core.config.deploy.resolved import StageConfig
from omni_core.distributed.language_plan import largest_share, plan_cuts
from omni_core.mesh.world import Mesh
from omni_core.weights.memory.free import free_on_host
from omni_core.weights.quantized.conversion import as_if_quantized
from omni_core.weights.quantized.selection import choose_layers


def check_division(skeleton: Any, config: StageConfig) -> None:
    """Refuses a `tensor_parallel_size` that cannot divide this model, once it is quantized."""
    chosen = []
    if quantization := config.settings.quantization_on_load:
        chosen = choose_layers(quantization, {type(skeleton).__name__: skeleton})
    with as_if_quantized(chosen):
        plan_cuts(skeleton, config.parallel.tensor)


def weight_share(skeleton: Any, config: StageConfig) -> float:
    """Returns the fraction of a language model's weights that its fullest rank holds."""
    ranks = devices_per_replica({"parallel_config": {}, **config.values})
    if ranks == 1 or skeleton is None or config.values.get("engine") == "vllm":
        return 1 / ranks
    return largest_share(skeleton, ranks)


@contextmanager
def turn_to_load(ranks: Mesh, model: Path) -> Iterator[None]:
    """Has the ranks load one after another, if the host cannot hold a whole model for each.

    A rank has the whole model on the host until it has cut out its share. `model` is its folder or
    its file.
    """
    group = ranks.control
    takes_turns = False
    if group.size > 1:
        files = [model] if model.is_file() else [*model.glob("*.safetensors"), *model.glob("*.bin")]
        needed = group.size * sum(file.stat().st_size for file in files)
        takes_turns = any(group.all_gather_values(needed > free_on_host()))
    for _ in range(group.rank if takes_turns else 0):
        group.all_gather_values(None)  # It returns once one more rank has loaded.
    yield
    for _ in range(group.size - group.rank if takes_turns else 0):
        group.all_gather_values(None)
