"""The case of a modular pipeline, which borrows its parts from a classic one."""

from dataclasses import dataclass

import diffusers
from PIL import Image

from sweep.case import Case


@dataclass(frozen=True)
class ModularCase(Case):
    classic: Case | None = None
    """The case that builds its models. Its own `parts` are only values for its configuration."""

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
        parts = self.classic.build().components
        names = [name for name in pipeline.components if parts.get(name) is not None]
        pipeline.update_components(**{name: parts[name] for name in names})
        pipeline.register_to_config(**self.parts)
        return pipeline


def modular(name, classic, *, options=(), **changes):
    """Returns the case that gives the modular class `name` the parts and request of `classic`."""
    takes = ModularCase(name).parameters
    kept = {option: value for option, value in classic.options.items() if option in takes}
    request = {"prompt": classic.prompt, "input": classic.input, "input_name": classic.input_name}
    request |= {"options": {**kept, **dict(options)}, **changes}
    return ModularCase(name, classic=classic, call=_first_sample, **request)


def _first_sample(pipeline, arguments):
    if "guidance_scale" in arguments.keys() - pipeline.blocks.input_names:
        pipeline.guider = pipeline.guider.new(guidance_scale=arguments.pop("guidance_scale"))
    state = pipeline(**arguments)
    if (images := state.get("images")) is not None:
        return {"images": images[0] if isinstance(images[0], list) else images}
    made = {"frames": state.get("videos"), "audio": state.get("audio")}
    if isinstance(made["frames"][0], Image.Image):  # Cosmos3 returns its one video bare.
        return {"frames": made["frames"]}
    return {kind: batch[0] for kind, batch in made.items() if batch is not None}
