"""Gives a modular pipeline the form of a classic one: a signature, a progress bar and an output."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from omni_core.api import InputError
from omni_core.integrations.routing import components
from omni_core.internals.modular import loop_blocks

_GUIDANCE = "guidance_scale"
_OUTPUTS = ("images", "videos", "audios", "audio")
_SET_FOR_EVERY_CALL = ("generator", "output_type")


class ModularAdapter:
    """A ModularAdapter calls a modular pipeline, and passes on the use of all its attributes.

    `adapter_class` makes a subclass for each pipeline, whose `__call__` names its blocks' inputs.
    """

    modular_outputs: list[str]
    """The names of the images, video and sound that its blocks end in."""
    modular: Any
    blocks: Any
    """A copy of the pipeline's blocks, to ask what they read."""

    def __init__(self, modular: Any) -> None:
        # Its models are attributes, as a classic pipeline's are, so that their caches are found.
        vars(self).update(components(modular), modular=modular, blocks=modular.blocks)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["modular"], name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.modular.components:
            setattr(self.modular, name, value)
            vars(self).pop(name, None)
        else:
            super().__setattr__(name, value)

    def run(self, arguments: dict[str, Any]) -> SimpleNamespace:
        """Runs the blocks, and returns the images, video and sound that they made."""
        scale = None if _GUIDANCE in self.blocks.input_names else arguments.pop(_GUIDANCE, None)
        self._refuse_unread(arguments)
        with self._guided_by(scale), self._reporting_progress():
            state = self.modular(**arguments)
        return SimpleNamespace(**{name: state.get(name) for name in self.modular_outputs})

    def _refuse_unread(self, arguments: Mapping[str, Any]) -> None:
        """Refuses an input that none of the blocks which these inputs select would read."""
        selected = self.blocks
        if hasattr(selected, "get_execution_blocks"):
            selected = selected.get_execution_blocks(**arguments)
        for name in arguments:
            is_count = name.endswith("_per_prompt")
            if name not in (*selected.input_names, *_SET_FOR_EVERY_CALL) and not is_count:
                raise InputError(
                    f"{type(self).__name__} would ignore `{name}` with these inputs. Leave it out, "
                    "or give the input that it belongs to."
                )
        for spec in selected.expected_components:
            has_namesake_input = f"{spec.name.removesuffix('net')}_image" in arguments
            if has_namesake_input and getattr(self.modular, spec.name, None) is None:
                raise InputError(f"This model has no {spec.name}. Leave its image out.")

    @contextmanager
    def _guided_by(self, scale: float | None) -> Iterator[None]:
        if scale is None:
            yield
            return
        guider = self.modular.guider
        self.modular.guider = guider.new(guidance_scale=scale)
        try:
            yield
        finally:
            self.modular.guider = guider

    @contextmanager
    def _reporting_progress(self) -> Iterator[None]:
        """Has the loops open the progress bar that was set on this adapter, if one was."""
        loops = list(loop_blocks(self.modular)) if "progress_bar" in vars(self) else []
        for loop in loops:
            loop.progress_bar = self.progress_bar
        try:
            yield
        finally:
            for loop in loops:
                vars(loop).pop("progress_bar", None)


def adapter_class(modular: Any) -> type[ModularAdapter]:
    """Returns the class that adapts this modular pipeline, under the name of the pipeline's own."""
    blocks = modular.blocks
    title = type(modular).__name__
    outputs = [output.name for output in blocks.outputs if output.name in _OUTPUTS]
    if not outputs:
        raise InputError(
            f"The blocks of this {title} end without making `images`, `videos` or `audios`. Add "
            "the block that decodes, or call the pipeline yourself, after optimize()."
        )
    inputs = {each.name: (each.default, each.type_hint) for each in blocks.inputs if each.name}
    guider_config = getattr(getattr(modular, "guider", None), "config", {})
    if _GUIDANCE in guider_config:  # There, it is a setting of the guider, and not an input.
        inputs.setdefault(_GUIDANCE, (guider_config[_GUIDANCE], float))

    def call(self: ModularAdapter, **arguments: Any) -> SimpleNamespace:
        return self.run(arguments)

    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)]
    for name, (default, hint) in inputs.items():
        kind, annotation = inspect.Parameter.KEYWORD_ONLY, hint or inspect.Parameter.empty
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    vars(call)["__signature__"] = inspect.Signature(parameters)
    return type(title, (ModularAdapter,), {"__call__": call, "modular_outputs": outputs})
