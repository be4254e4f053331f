"""Creates a stage from its resolved settings, and a connector from its name."""

from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

from omni_core.api import Connector, Cores, Request, Stage, StageSetup, StageSpec
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.kernels.selection import Selector
from omni_core.plugin.errors import OmniError, unknown
from omni_core.plugin.families import load_reference, package_of
from omni_core.runtime.device_dtype import fit_dtype
from omni_core.runtime.stage_providers import (
    StageProvider,
    plugin_provider,
    provider_of,
    stock_provider,
)
from omni_core.weights.offload.choice import check_name

if TYPE_CHECKING:
    from omni_core.stages.diffusion.stage import DiffusionStage

_CONNECTOR_GROUP = "omni.connectors"


def spec_of(config: StageConfig) -> StageSpec:
    """Returns what a stage's class is told about it, before any device or weight is needed."""
    return StageSpec(**config.spec_fields())


def open_stage(
    config: StageConfig,
    selector: Selector,
    cores: Cores,
    expected: Request | None,
    provider: StageProvider | None = None,
) -> Stage:
    """Loads a stage's model. `expected` is the request that its memory is planned for."""
    if config.settings.attention is not None and config.values.get("engine") != "vllm":
        selector.named("attention", config.settings.attention)  # It raises for an unknown name.
    if config.loaded_pipeline is None:
        config = fit_dtype(config, selector)
    check_name(config.settings, selector.platform)
    provider = provider or provider_of(config)
    setup = StageSetup(
        **config.spec_fields(),
        platform=selector.platform,
        kernels=selector,
        cores=cores,
        expected_request=expected,
    )
    if config.loaded_pipeline is not None:
        return diffusion_class_of(config).of_loaded(setup, config.loaded_pipeline)
    stock = plugin_provider(setup.kind)
    if stock is not None and stock != provider:
        setup = replace(setup, stock=partial(_create_stock_stage, config, setup))
    return _create_stage(provider, setup)


def diffusion_class_of(config: StageConfig) -> "type[DiffusionStage]":
    """Returns the class that can read a diffusion stage's checkpoint without loading it."""
    from omni_core.stages.diffusion.stage import DiffusionStage

    provider = provider_of(config)
    if provider.family is not None:
        factory = provider.load()
        if isinstance(factory, type) and issubclass(factory, DiffusionStage):
            return factory
    return DiffusionStage


def open_connector(config: ConnectorConfig) -> Connector:
    """Creates one end of an edge. A connector is imported only when a deploy file names it."""
    entries = metadata.entry_points(group=_CONNECTOR_GROUP)
    if config.name not in entries.names:
        raise unknown(f"entry in {_CONNECTOR_GROUP}:", config.name, entries.names)
    entry = entries[config.name]
    package = package_of(entry)
    connector = load_reference(entry.value, repr(config.name), package)(config.extra)
    if not isinstance(connector, Connector):
        raise OmniError(f"{config.name!r}, of the package {package}, did not return a Connector.")
    return connector


def _create_stock_stage(config: StageConfig, setup: StageSetup) -> Stage:
    provider = stock_provider(config)
    assert provider is not None
    return _create_stage(provider, setup)


def _create_stage(provider: StageProvider, setup: StageSetup) -> Stage:
    stage = provider.load()(setup)
    if not isinstance(stage, Stage):
        raise OmniError(f"{provider.describe()}, did not return a Stage.")
    return stage
