"""The case of a modular pipeline, which may borrow its parts from a classic one."""

from collections.abc import Callable
from dataclasses import dataclass

import diffusers
from PIL import Image

from sweep.case import Case
from sweep.parts import build


def _first_sample(pipeline, arguments):
    if "guidance_scale" in arguments.keys() - pipeline.blocks.input_names:
        pipeline.guider = pipeline.guider.new(guidance_scale=arguments.pop("guidance_scale"))
    state = pipeline(**arguments)
    if (images := state.get("images")) is not None:
        return {"images": images[0] if isinstance(images[0], list) else images}
    outputs = {output.name: state.get(output.name) for output in pipeline.blocks.outputs}
    made = {"frames": outputs.get("videos"), "audio": outputs.get("audio", outputs.get("audios"))}
    if made["frames"] is not None and isinstance(
        made["frames"][0], Image.Image
    ):  # Cosmos3 returns its one video bare.
        return {"frames": made["frames"]}
    return {kind: batch[0] for kind, batch in made.items() if batch is not None}


@dataclass(frozen=True)
class ModularCase(Case):
    call: Callable = _first_sample
    classic: Case | None = None
    """The case that builds the models which `parts` lacks. Nothing is chosen by annotation."""

    @property
    def blocks(self):
        return getattr(diffusers, self.pipeline_class.default_blocks_name)()

    @property
    def parameters(self):
        return self.blocks.input_names

    def load(self, folder):
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
        return pipeline

    def build(self):
        pipeline = self.pipeline_class()
        parts = {name: build(part, name) for name, part in self.parts.items()}
        if self.classic is not None:
            parts = self.classic.build().components | parts
        models = {name: parts[name] for name in pipeline.components if parts.get(name) is not None}
        pipeline.update_components(**models)
        pipeline.register_to_config(**{name: parts[name] for name in self.parts.keys() - models})
        return pipeline


def modular(name, classic, *, options=(), **changes):
    """Returns the case that gives the modular class `name` the parts and request of `classic`."""
    takes = ModularCase(name).parameters
    kept = {option: value for option, value in classic.options.items() if option in takes}
    request = {"prompt": classic.prompt, "input": classic.input, "input_name": classic.input_name}
    request |= {"options": {**kept, **dict(options)}, **changes}
    return ModularCase(name, classic=classic, **request)
