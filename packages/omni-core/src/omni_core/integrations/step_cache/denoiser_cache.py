"""Runs one of diffusers' step caches with state for each request, and each guidance pass in it."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from omni_core.api import InputError
from omni_core.config.cache import StepCache
from omni_core.integrations.step_cache.limits import diffusers_config
from omni_core.internals.step_cache import (
    cache_attributes,
    current_context,
    current_timestep,
    enabled_cache_config,
    on_cache_reset,
    remove_cache_leftovers,
    set_enabled_cache_config,
    stateful_hooks,
    steps_in_run,
)

_ATTRIBUTE = "_omni_step_cache"


class _DenoiserCall(NamedTuple):
    """What is remembered of a guidance pass's last call, to notice when a new request begins."""

    shapes: list[torch.Size]
    timestep: float | None
    """It is None where there is a scheduler, whose new schedule marks a new request anyway."""

    def continues(self, previous: "_DenoiserCall") -> bool:
        """Returns whether this is a later step of the same request, whose timesteps fall."""
        if self.shapes != previous.shapes:
            return False
        if self.timestep is None or previous.timestep is None:
            return True
        return self.timestep < previous.timestep


class DenoiserCache:
    """One denoiser's step cache. Before each call, it chooses the state that the hooks see."""

    def __init__(self, model: Any, settings: StepCache) -> None:
        from diffusers.hooks.hooks import StateManager

        self.model = model
        self.settings = settings
        self.calls = 0
        self.reusing_calls = 0
        """The calls in which the cache saved some work."""
        self._config = diffusers_config(settings)
        self._signature = inspect.signature(type(model).forward)
        self._context_listener = StateManager(object)  # Receives the caller's cache context.
        self._attributes_before: dict[nn.Module, dict[str, Any]] = {}
        """For each module that enabling the cache changed, what it had before."""
        self._hooked_forwards: dict[nn.Module, object] = {}
        self._hooks: list[Any] = []
        self._state_managers: list[Any] = []
        self._torch_hook_handles: list[Any] = []
        self._timestep = 0.0
        self.reset()

    def __reduce__(self) -> NoReturn:
        # diffusers' hooks are closures, through which a copy would run the original's weights.
        raise InputError('A model with a step cache cannot be copied. Set `cache="none"` first.')

    def enable(self) -> None:
        """Has diffusers hook the model, and takes charge of those hooks' state."""
        from diffusers.hooks.hooks import StateManager

        model = self.model
        other_hooks = stateful_hooks(model)
        vars(model)[_ATTRIBUTE] = self
        self._enable_in_diffusers()
        self._hooks = list(stateful_hooks(model) - other_hooks)
        managers: set[Any] = set()
        for hook in self._hooks:
            managers.update(x for x in vars(hook).values() if isinstance(x, StateManager))
        self._state_managers = list(managers)
        # diffusers gives the context to each StateManager that is an attribute of a hook.
        self._hooks[0].listener = self._context_listener
        on_cache_reset(model, self.reset)
        # torch's hooks run outside every wrapper of `forward`, and outlast accelerate's.
        before_call = torch.compiler.disable(self._before_call)
        self._torch_hook_handles = [
            model.register_forward_pre_hook(before_call, with_kwargs=True),
            model.register_forward_hook(torch.compiler.disable(self._count_call)),
        ]

    def _enable_in_diffusers(self) -> None:
        """Calls `enable_cache`, and notes what it changed, even if it fails half way."""
        if hasattr(self._config, "current_timestep_callback"):
            self._config.current_timestep_callback = lambda: self._timestep
        snapshot = {module: cache_attributes(module) for module in self.model.modules()}
        try:
            self.model.enable_cache(self._config)
        finally:
            set_enabled_cache_config(self.model, self._config)  # So that `disable_cache` undoes it.
            for module, before in snapshot.items():
                if cache_attributes(module) != before:
                    self._attributes_before[module] = before
        for module, before in self._attributes_before.items():
            forward = vars(module).get("forward")
            if forward is not before.get("forward"):
                self._hooked_forwards[module] = forward

    @property
    def is_enabled(self) -> bool:
        """Whether it is in force, which it is until someone calls the model's `disable_cache`."""
        return enabled_cache_config(self.model) is self._config

    @property
    def was_wrapped(self) -> bool:
        """Whether another library has since wrapped a hooked layer, which `remove` would undo."""
        return self.is_enabled and any(
            vars(module).get("forward") is not forward
            for module, forward in self._hooked_forwards.items()
        )

    def remove(self) -> None:
        """Takes the cache off the model, and leaves no trace of it."""
        for handle in self._torch_hook_handles:
            handle.remove()
        if self.is_enabled:
            self.model.disable_cache()
        for module, before in self._attributes_before.items():
            remove_cache_leftovers(module, before)
        del vars(self.model)[_ATTRIBUTE]

    def reset(self) -> None:
        """Forgets the current request."""
        self._clear_states()
        self._schedule: Any = None
        """The scheduler's `timesteps`, whose identity tells one request from the next."""
        self._step: object = None
        self._pass_in_step = 0

    def _clear_states(self) -> None:
        for manager in self._state_managers:
            manager.reset()
        for hook in self._hooks:
            hook.reset_state(self.model)
        self._broadcast_states: dict[tuple[str, object], object] = {}
        """Attention broadcast's state, for each name of a guidance pass and each hook."""
        self._last_calls: dict[str, _DenoiserCall] = {}
        """The last call of each guidance pass, by the pass's name."""

    def _before_call(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Gives the hooks the state of this call's request and guidance pass."""
        if not self.is_enabled:
            return
        pipeline = _calling_pipeline()
        context = current_context(self._context_listener)
        schedule = getattr(getattr(pipeline, "scheduler", None), "timesteps", None)
        if schedule is not self._schedule:  # Each request has its scheduler make a new one.
            self.reset()
            self._schedule = schedule
        inputs = self._signature.bind_partial(model, *args, **kwargs).arguments
        if context is None:
            context = self._context_by_order(pipeline, inputs)

        call = _DenoiserCall(
            shapes=[value.shape for value in inputs.values() if isinstance(value, Tensor)],
            timestep=_as_number(inputs.get("timestep")) if schedule is None else None,
        )
        previous = self._last_calls.get(context.name)
        if previous is not None and not call.continues(previous):
            self._clear_states()
        if not self._last_calls and self.settings.backend == "mag_cache":
            self._fit_mag_ratios(pipeline, context)
        self._last_calls[context.name] = call

        for manager in self._state_managers:
            manager.set_context(context)
        if self.settings.backend == "pyramid_attention_broadcast":
            self._choose_broadcast_states(pipeline, context.name)

    def _context_by_order(self, pipeline: Any, inputs: Mapping[str, Any]) -> Any:
        """Returns a cache context that names a guidance pass by its place in its step.

        Many pipelines name no pass, but make theirs in the same order at each step.
        """
        from diffusers.hooks.hooks import CacheContext

        if pipeline is None:
            raise InputError(
                "With a step cache, name each guidance pass: call the model inside "
                '`with model.cache_context("cond"):` or "uncond".'
            )
        index = getattr(getattr(pipeline, "scheduler", None), "step_index", None)
        if index is None:
            step: object = ("timestep", _as_number(inputs.get("timestep")))
        else:
            step = ("index", index)
        self._pass_in_step = self._pass_in_step + 1 if step == self._step else 0
        self._step = step
        return CacheContext(f"pass {self._pass_in_step}")

    def _fit_mag_ratios(self, pipeline: Any, context: Any) -> None:
        """Stretches the calibrated ratios over this request's number of steps."""
        from diffusers.hooks.mag_cache import nearest_interp

        ratios = torch.tensor(self.settings.options["mag_ratios"], device="cpu")
        default_steps = len(ratios if self._schedule is None else self._schedule)
        scheduled_steps = context.num_inference_steps or default_steps
        steps = steps_in_run(pipeline) or scheduled_steps
        # Image-to-image runs only the end of the schedule.
        self._config.mag_ratios = nearest_interp(ratios, max(scheduled_steps, steps))[-steps:]
        self._config.num_inference_steps = steps

    def _choose_broadcast_states(self, pipeline: Any, pass_name: str) -> None:
        """Swaps in this pass's states, since diffusers would answer one pass with the other's."""
        timestep = current_timestep(pipeline)
        if timestep is None:
            scheduler: Any = getattr(pipeline, "scheduler", None)
            if not hasattr(scheduler, "step_index"):
                raise InputError(
                    f"{self.settings.backend} cannot learn the timestep from this caller. "
                    "Call the pipeline that it was set on, or choose another cache."
                )
            timestep = scheduler.timesteps[scheduler.step_index or scheduler.begin_index or 0]
        self._timestep = _as_number(timestep) or 0.0
        for hook in self._hooks:
            hook.state = self._broadcast_states.setdefault((pass_name, hook), type(hook.state)())

    def _count_call(self, *_: object) -> None:
        if not self.is_enabled or self.settings.backend == "text_kv_cache":
            return
        self.calls += 1
        if self._last_call_reused_work():
            self.reusing_calls += 1

    def _last_call_reused_work(self) -> bool:
        backend = self.settings.backend
        if backend == "pyramid_attention_broadcast":
            return any(self._was_broadcast(hook) for hook in self._hooks)
        states = [manager.get_state() for manager in self._state_managers]
        if backend == "taylorseer_cache":
            return any(state.last_update_step not in (None, state.current_step) for state in states)
        if backend == "sea_cache":
            return bool(states[0].consecutive_cached > 0)
        return not states[0].should_compute

    def _was_broadcast(self, hook: Any) -> bool:
        """Returns whether an attention layer's hook answered the last call with an older output."""
        low, high = hook.timestep_skip_range
        iteration = max(hook.state.iteration - 1, 0)
        return bool(low < self._timestep < high and iteration % hook.block_skip_range != 0)


def cache_of(model: nn.Module) -> DenoiserCache | None:
    """Returns the cache that omni has put on this denoiser, if any."""
    return vars(model).get(_ATTRIBUTE)


def _as_number(timestep: Any) -> float | None:
    return None if timestep is None else float(torch.as_tensor(timestep).max())


def _calling_pipeline() -> Any:
    """Returns the pipeline that is calling the denoiser, or None.

    It is read from the stack: pipelines share models, and an instance's `__call__` cannot be set.
    """
    from diffusers import DiffusionPipeline, ModularPipeline

    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__call__" and code.co_argcount:
            caller = frame.f_locals.get(code.co_varnames[0])
            if isinstance(caller, DiffusionPipeline | ModularPipeline):
                return caller
        frame = frame.f_back
    return None
