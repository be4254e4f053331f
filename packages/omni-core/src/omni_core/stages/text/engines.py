"""Chooses the engine that runs a text stage's model, and starts it."""

from collections.abc import Callable
from pathlib import Path

from omni_core.api import Cores
from omni_core.checkpoints.text import TextModel
from omni_core.config.deploy.resolved import StageConfig
from omni_core.integrations.decoding.backbone import Backbone
from omni_core.kernels.selection import Selector
from omni_core.mesh.world import Mesh, join
from omni_core.stages.text.embedded import EmbeddedEngine
from omni_core.stages.text.engine import Engine
from omni_core.stages.text.grammar import GrammarCompiler


def start_engine(
    config: StageConfig,
    model: TextModel,
    selector: Selector,
    cores: Cores,
    grammars: GrammarCompiler | None,
    load: Callable[[Mesh], Path | Backbone],
) -> Engine:
    """Starts the engine that the stage asks for.

    `load` returns what the embedded engine runs: a model's folder, or this rank's share of a model
    that is loaded.
    """
    if config.values.get("engine") == "vllm":
        from omni_core.stages.text.vllm_engine import VllmEngine

        return VllmEngine(config, model.plain_folder, selector, grammars=grammars)
    ranks = join(config.parallel, config.rank_assignment, selector.backend.collective_backend)
    return EmbeddedEngine(config, load(ranks), selector, cores, ranks=ranks, grammars=grammars)
