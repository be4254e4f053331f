"""The part of `omni plan` that shows a diffusion stage's memory plan and kernels."""

import math
from dataclasses import asdict
from typing import Any

from omni_core.api import MemoryEstimate, Platform
from omni_core.config.deploy.resolved import StageConfig, shown
from omni_core.config.settings import Settings
from omni_core.config.sources import SourceKind
from omni_core.config.values import format_bytes
from omni_core.kernels.platforms import open_platform
from omni_core.planning.planner import Plan, Planner
from omni_core.planning.shares import context_bytes
from omni_core.planning.vae_memory import decode_route
from omni_core.plugin import InputError
from omni_core.plugin.discovery import Candidate
from omni_core.runtime import recognition
from omni_core.runtime.stage_loading import diffusion_class_of
from omni_core.runtime.stage_providers import plugin_provider, provider_of
from omni_core.runtime.tenants import estimate_of
from omni_core.stages.diffusion.planning import available_memory, describe_division, make_planner
from omni_core.stages.diffusion.stage import DiffusionStage
from omni_core.weights.offload.choice import check_name
from omni_core.weights.offload.group import has_device_memory

_OPERATORS_SHOWN = ("attention", "vae_decode", "vae_encode")


class DiffusionReport:
    """A DiffusionReport plans one request of a diffusion stage. It loads no weights."""

    def __init__(
        self,
        stage: StageConfig,
        backend: Candidate,
        options: dict[str, Any],
        device_memory: int | None,
    ) -> None:
        assert backend.record is not None
        self.report: dict[str, Any] = {}
        """The keys for `--json`, once `plan` has been called."""
        self.rows: list[tuple[str, str]] = []
        """The table's rows, each a name and a text."""
        self._stage = stage
        self._backend = backend.record
        self._options = stage.values["default_sampling_params"] | options
        self._selector = open_platform(backend.name) if backend.available else None
        platform: Any = self._selector.platform if self._selector else backend.record.factory()
        self._platform: Platform = platform
        self._planner: Planner | None = None
        self._division: list[str] = []
        self._origins: dict[str, str] = {}
        self._is_other_stage = False
        self._note: str | None = None
        """Why there is no memory plan, or how far it can be trusted."""
        check_name(stage.settings, self._platform)
        # A recipe's own model is known to exist, so its settings are worth showing without it.
        if stage.source_of("model").kind is SourceKind.RECIPE and recognition.is_out_of_reach(
            stage
        ):
            self._note = f"not planned, since {stage.model} is not cached or within reach"
        else:
            self._make_planner(device_memory)

    def estimate(self) -> tuple[MemoryEstimate | None, str | None]:
        """Returns the stage's estimate for this request, or else None and the reason."""
        if self._is_other_stage:
            return estimate_of(self._stage, self._backend)
        if self._planner is None:
            return None, self._note
        return self._planner.memory_estimate(self._planner.shapes.work(self._options)), None

    def plan(self, samples: int, share: int | None) -> None:
        """Fills in `report` and `rows`. `share` is the stage's part of a device that is shared."""
        planner = self._planner
        if planner is None:
            self._add_note()
        else:
            planner.keep_within(math.inf if share is None else share)
            plan = planner.for_request(self._options, samples)
            self.report |= _memory_report(self._stage, planner, plan, self._dtype)
            self.rows += _memory_rows(self._stage, planner, plan, self._dtype)
            if self._origins:
                self.report["component_sources"] = self._origins
                self.rows += [("component", f"{name}: {at}") for name, at in self._origins.items()]
            if self._division:
                self.report["weight_division"] = self._division
                self.rows += [("ranks", line) for line in self._division]
            self._add_note()
            self._add_vae_kernel(planner, plan)
        self._add_kernels()

    def _make_planner(self, device_memory: int | None) -> None:
        stage = self._stage
        stage_class, provider = diffusion_class_of(stage), provider_of(stage)
        # Another package's stage may wrap omni's own, or may load a model that omni's cannot read.
        self._is_other_stage = stage_class is DiffusionStage and provider != plugin_provider(
            "diffusion"
        )
        try:
            checkpoint, self._settings = stage_class.inspect_checkpoint(stage)
        except InputError as error:
            if not self._is_other_stage:
                raise
            self._note = (
                f"not planned, since {provider.name} loads this model itself. omni's own stage "
                f"would say: {error}"
            )
            return
        if self._is_other_stage:
            self._note = f"as omni's own stage would use it; that of {provider.name} may differ"
        self._origins = dict(getattr(checkpoint, "origins", {}))
        self._dtype = str(checkpoint.dtype).removeprefix("torch.")
        available = self._available(device_memory)
        self._planner = make_planner(
            checkpoint,
            checkpoint.skeletons,
            self._settings,
            self._platform,
            available,
            stage.parallel,
        )
        self._division = describe_division(checkpoint.skeletons, stage.parallel)

    def _available(self, device_memory: int | None) -> float:
        stage = self._stage
        if device_memory and not self._settings.max_memory:
            if has_device_memory(self._platform):
                return device_memory - context_bytes(device_memory)
            return device_memory // stage.parallel.size
        is_here = self._selector is not None and not stage.on_ray  # A node's memory is not ours.
        return available_memory(self._settings, self._platform if is_here else None, stage.parallel)

    def _add_note(self) -> None:
        if self._note:
            self.report["memory"] = self._note
            self.rows.append(("memory", self._note))

    def _add_vae_kernel(self, planner: Planner, plan: Plan) -> None:
        if self._selector is None:
            return
        route = decode_route(
            planner.shapes,
            self._settings,
            plan.work,
            plan.vae_room,
            plan.vae_method,
            self._selector,
        )
        if route is not None:
            self.report["vae_kernel"] = route.kernel
            self.report["vae_kernel_refusals"] = dict(route.refusals)
            self.rows.append(("VAE kernel", f"{route.kernel}, for this request"))
            self.rows += [("", f"{kernel} refused: {why}") for kernel, why in route.refusals]

    def _add_kernels(self) -> None:
        """Lists the kernels that each call is offered to, in order."""
        if (
            self._selector is None
        ):  # Which kernels exist, and their order, may depend on the device.
            self.report["kernels"] = None
            text = "known only where its hardware is"
            order: Any = self._backend.defaults.get("kernel_order")
            if order is not None:
                text += f"; its default order is {', '.join(order.value)} ({order.reason})"
            self.rows.append(("kernels", text))
            return

        kernels = {}
        for operator in _OPERATORS_SHOWN:
            # An approximate kernel runs only when it is chosen by name.
            ranking = self._selector.ranking(operator)
            kernels[operator] = [kernel.name for kernel in ranking if not kernel.approximate]
        if self._stage.settings.attention is not None:
            kernels["attention"] = [self._stage.settings.attention]
        self.report["kernels"] = kernels
        self.rows += [(operator, ", then ".join(names)) for operator, names in kernels.items()]


def _memory_report(stage: StageConfig, planner: Planner, plan: Plan, dtype: str) -> dict[str, Any]:
    return {
        "dtype": dtype,
        "offload": plan.offload.mode,
        "offload_components": list(plan.offload.components),
        "offload_weight_bytes": plan.weight_peak,
        "diffusion_offload_config": plan.offload.compact(),
        "vae_use_tiling": bool(plan.tile or stage.values["vae_use_tiling"]),
        "vae_tile": plan.tile,
        "vae_tiles_approximate": plan.vae_method.is_approximate,
        "request": asdict(plan.work),
        "weight_bytes": planner.weight_bytes,
        "on_demand_weight_bytes": planner.on_demand_bytes,
        "expected_peak_bytes": plan.peak_bytes,
        "available_bytes": None if math.isinf(plan.available) else int(plan.available),
    }


def _memory_rows(
    stage: StageConfig, planner: Planner, plan: Plan, dtype: str
) -> list[tuple[str, str]]:
    loras = ", ".join(f"{lora.path} at {lora.scale:g}" for lora in stage.settings.lora)
    available = "unknown; give --max-memory"
    if not math.isinf(plan.available):
        available = format_bytes(int(plan.available))
    return [
        ("model", str(stage.model)),
        ("platform", stage.platform),
        ("dtype", dtype),
        ("request", str(plan.work)),
        ("offload", _describe_offload(plan, stage.settings)),
        ("VAE", f"decodes {plan.vae_method.describe()}"),
        ("LoRA", loras or "none"),
        ("step cache", stage.values["cache_backend"]),
        ("quantization", shown(stage.values["quantization"] or "none")),
        ("weights", format_bytes(planner.weight_bytes)),
        *_on_demand_rows(planner),
        ("on the device", plan.describe_weights()),
        ("expected peak", f"{format_bytes(plan.peak_bytes)}, beyond Python and its libraries"),
        ("available", available),
    ]


def _on_demand_rows(planner: Planner) -> list[tuple[str, str]]:
    if not planner.on_demand_bytes:
        return []
    return [("on the host", f"{format_bytes(planner.on_demand_bytes)} of them, loaded on demand")]


def _describe_offload(plan: Plan, settings: Settings) -> str:
    text = plan.offload.mode
    if plan.offload.components:
        text += f" of {', '.join(plan.offload.components)}"
    if plan.offload.resident_layers:
        text += f"; {plan.offload.resident_layers} blocks resident"
    chosen_by = "auto, from" if settings.offload.mode == "auto" else "from"
    return f"{text} ({chosen_by} {settings.sources['offload']})"
