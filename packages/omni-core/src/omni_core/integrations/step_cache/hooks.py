"""Runs diffusers' step caches with state for each request, and for each guidance pass in it."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.cache import StepCache
from omni_core.integrations.step_cache.limits import check, denoisers, diffusers_config
from omni_core.weights.offload.structure import unwrapped

__all__ = ["check", "describe", "install", "installed", "reset"]

_ATTRIBUTE = "_omni_step_cache"
_RESTORED = ("forward", "_diffusers_hook", "_cache_config", "_reset_stateful_cache", _ATTRIBUTE)


def install(obj: object, components: Mapping[str, nn.Module], cache: StepCache | None) -> None:
    """Sets, replaces or removes the cache. After a failure, the earlier one is in place."""
    pipeline_class = None if isinstance(obj, nn.Module) else type(getattr(obj, "_pipeline", obj))
    earlier, models = _attached(obj), []
    if cache is not None:
        check(cache, pipeline_class, components)
        models = denoisers(pipeline_class, components)
    for model in models:
        ours = vars(model).get(_ATTRIBUTE)
        if model.is_cache_enabled and not (ours and ours.is_on):
            raise InputError("The model already has a cache. Call its `disable_cache()` first.")
    if any(one.is_covered for one in earlier):
        raise InputError(
            "The cache cannot be changed, because another library has wrapped its layers since. "
            "Undo that first, or set the cache last."
        )
    kept = [(one.model, one.cache) for one in earlier if one.is_on]
    try:
        _replace(obj, [(model, cache) for model in models if cache])
    except BaseException:
        _replace(obj, kept)
        raise


def installed(obj: object) -> StepCache | None:
    return next((one.cache for one in _attached(obj) if one.is_on), None)


def reset(obj: object) -> None:
    for one in _attached(obj):
        one.reset()


def describe(obj: object) -> str | None:
    if (cache := installed(obj)) is None:
        return None
    calls = sum(one.calls for one in _attached(obj))
    reused = sum(one.reused for one in _attached(obj))
    work = f": reused earlier work in {reused} of {calls} denoiser calls" if calls else ""
    return cache.backend + work


def _attached(obj: object) -> list["_Attached"]:
    pipeline = getattr(obj, "_pipeline", obj)  # An Omni has one.
    parts = [obj] if isinstance(obj, nn.Module) else getattr(pipeline, "__dict__", {}).values()
    models = dict.fromkeys(unwrapped(part) for part in parts if isinstance(part, nn.Module))
    return [vars(model)[_ATTRIBUTE] for model in models if _ATTRIBUTE in vars(model)]


def _replace(obj: object, wanted: list[tuple[nn.Module, StepCache]]) -> None:
    for one in _attached(obj):
        one.remove()
    for model, cache in wanted:
        _Attached(model, cache).enable()


class _Attached:
    """One denoiser's cache. Before each call it chooses the state that diffusers' hooks see."""

    def __init__(self, model: Any, cache: StepCache) -> None:
        from diffusers.hooks.hooks import StateManager

        self.model, self.cache, self.config = model, cache, diffusers_config(cache)
        self.calls = self.reused = 0
        self._signature = inspect.signature(type(model).forward)
        self._listener = StateManager(object)  # Receives the caller's cache context.
        self._before: dict[nn.Module, dict[str, Any]] = {}
        self._forwards: dict[nn.Module, object] = {}
        self._hooks: list[Any] = []
        self._managers: list[Any] = []
        self._handles: list[Any] = []
        self._timestep = 0.0
        self.reset()

    def __reduce__(self) -> NoReturn:
        """diffusers' hooks are closures, through which a copy would run the original's weights."""
        raise InputError('A model with a step cache cannot be copied. Set `cache="none"` first.')

    def enable(self) -> None:
        from diffusers.hooks.hooks import StateManager

        model = self.model
        self._before = {m: _own(m) for m in model.modules()}
        others = _hooks_in(model)
        vars(model)[_ATTRIBUTE] = self
        if hasattr(self.config, "current_timestep_callback"):
            self.config.current_timestep_callback = lambda: self._timestep
        try:
            model.enable_cache(self.config)
        finally:
            model._cache_config = self.config  # So that `disable_cache` also undoes half of it.
            self._before = {m: own for m, own in self._before.items() if _own(m) != own}
        self._forwards = {
            m: vars(m)["forward"]
            for m, own in self._before.items()
            if vars(m).get("forward") is not own.get("forward")
        }
        self._hooks = [hook for hook in _hooks_in(model) - others if hook._is_stateful]
        found = (value for hook in self._hooks for value in vars(hook).values())
        self._managers = list({value for value in found if isinstance(value, StateManager)})
        self._hooks[0].listener = self._listener
        model._reset_stateful_cache = self._finish
        # torch's hooks run outside every wrapper of `forward`, and outlast accelerate's.
        self._handles = [
            model.register_forward_pre_hook(torch.compiler.disable(self._enter), with_kwargs=True),
            model.register_forward_hook(torch.compiler.disable(self._count)),
        ]

    @property
    def is_on(self) -> bool:
        """False once someone has called the model's `disable_cache`."""
        return self.model._cache_config is self.config

    @property
    def is_covered(self) -> bool:
        return self.is_on and any(
            vars(module).get("forward") is not ours for module, ours in self._forwards.items()
        )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        was_on = self.is_on
        if was_on:
            self.model.disable_cache()
        for module, own in self._before.items():
            # diffusers leaves a `forward` and a registry on each instance that it has hooked.
            stock = getattr(vars(module).get("forward"), "__func__", None) is type(module).forward
            unused = {
                "forward": stock,
                "_diffusers_hook": not _hooks_in(module, recurse=False),
                "_cache_config": vars(module).get("_cache_config") is None,
            }
            for name in _RESTORED:
                if name not in own and unused.get(name, True):
                    vars(module).pop(name, None)

    def reset(self) -> None:
        self._forget()
        self._schedule: object = None
        self._step: object = None
        self._pass = 0

    def _forget(self) -> None:
        for manager in self._managers:
            manager.reset()
        for hook in self._hooks:
            hook.reset_state(self.model)
        self._broadcasts: dict[tuple[str, object], object] = {}
        self._seen: dict[str, tuple[list[torch.Size], float | None]] = {}

    def _finish(self, recurse: bool = True) -> None:
        """Pipelines call this after a successful run."""
        self.reset()
        type(self.model)._reset_stateful_cache(self.model, recurse)

    def _enter(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        from diffusers.hooks.hooks import CacheContext

        if not self.is_on:
            return
        pipeline, context = _calling_pipeline(), self._listener._context
        scheduler = getattr(pipeline, "scheduler", None)
        schedule = getattr(scheduler, "timesteps", None)
        if schedule is not self._schedule:  # Each request has its scheduler make a new one.
            self.reset()
            self._schedule = schedule
        inputs = self._signature.bind_partial(model, *args, **kwargs).arguments
        if context is None:
            if pipeline is None:
                raise InputError(
                    "With a step cache, name each guidance pass: call the model inside "
                    '`with model.cache_context("cond"):` or "uncond".'
                )
            # Many pipelines name no pass, but make theirs in the same order at each step.
            index = getattr(scheduler, "step_index", None)
            step = index, _level(inputs.get("timestep")) if index is None else None
            self._pass = self._pass + 1 if step == self._step else 0
            self._step = step
            context = CacheContext(f"pass {self._pass}")
        shapes = [value.shape for value in inputs.values() if isinstance(value, Tensor)]
        # Without a scheduler to ask, a timestep that does not fall begins a request.
        level = _level(inputs.get("timestep")) if schedule is None else None
        last_shapes, last = self._seen.get(context.name, (shapes, None))
        if shapes != last_shapes or (level is not None and last is not None and level >= last):
            self._forget()
        if not self._seen and self.cache.backend == "mag_cache":
            self._fit_ratios(pipeline, context)
        self._seen[context.name] = shapes, level
        for manager in self._managers:
            manager.set_context(context)
        if self.cache.backend == "pyramid_attention_broadcast":
            self._choose_broadcasts(pipeline, context.name)

    def _fit_ratios(self, pipeline: Any, context: Any) -> None:
        from diffusers.hooks.mag_cache import nearest_interp

        ratios = torch.tensor(self.cache.options["mag_ratios"], device="cpu")
        whole: Any = ratios if self._schedule is None else self._schedule
        total = context.num_inference_steps or len(whole)
        steps = getattr(pipeline, "_num_timesteps", None) or total
        # Image-to-image runs only the end of the schedule.
        self.config.mag_ratios = nearest_interp(ratios, max(total, steps))[-steps:]
        self.config.num_inference_steps = steps

    def _choose_broadcasts(self, pipeline: Any, name: str) -> None:
        """diffusers keeps one state, and would answer one guidance pass with the other's."""
        timestep = getattr(pipeline, "_current_timestep", None)
        if timestep is None:
            scheduler: Any = getattr(pipeline, "scheduler", None)
            if not hasattr(scheduler, "step_index"):
                raise InputError(
                    f"{self.cache.backend} cannot learn the timestep from this caller. "
                    "Call the pipeline that it was set on, or choose another cache."
                )
            timestep = scheduler.timesteps[scheduler.step_index or scheduler.begin_index or 0]
        self._timestep = _level(timestep) or 0.0
        for hook in self._hooks:
            hook.state = self._broadcasts.setdefault((name, hook), type(hook.state)())

    def _count(self, *_: object) -> None:
        backend = self.cache.backend
        if not self.is_on or backend == "text_kv_cache":
            return
        states = [manager.get_state() for manager in self._managers]
        if backend == "pyramid_attention_broadcast":
            reused = any(
                hook.timestep_skip_range[0] < self._timestep < hook.timestep_skip_range[1]
                and max(hook.state.iteration - 1, 0) % hook.block_skip_range
                for hook in self._hooks
            )
        elif backend == "taylorseer_cache":
            reused = any(s.last_update_step not in (None, s.current_step) for s in states)
        elif backend == "sea_cache":
            reused = states[0].consecutive_cached > 0
        else:
            reused = not states[0].should_compute
        self.calls += 1
        self.reused += reused


def _own(module: nn.Module) -> dict[str, Any]:
    return {name: vars(module)[name] for name in _RESTORED if name in vars(module)}


def _hooks_in(model: nn.Module, recurse: bool = True) -> set[Any]:
    registries = (vars(m).get("_diffusers_hook") for m in (model.modules() if recurse else [model]))
    return {hook for registry in registries if registry for hook in registry.hooks.values()}


def _level(timestep: Any) -> float | None:
    return None if timestep is None else float(torch.as_tensor(timestep).max())


def _calling_pipeline() -> Any:
    """Read from the stack: pipelines share models, and an instance's `__call__` cannot be set."""
    from diffusers import DiffusionPipeline, ModularPipeline

    frame = inspect.currentframe()
    while frame is not None:
        if (code := frame.f_code).co_name == "__call__" and code.co_argcount:
            caller = frame.f_locals.get(code.co_varnames[0])
            if isinstance(caller, DiffusionPipeline | ModularPipeline):
                return caller
        frame = frame.f_back
    return None
