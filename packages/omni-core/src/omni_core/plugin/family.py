"""The frozen record that an `omni.families` entry point resolves to.

A record is loaded by every command, so it imports no torch. Whatever needs torch is given as a
reference, "package.module:name", and is imported when it is first used.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol, Self

from omni_core.plugin.record import check_contract


class ModelFiles(Protocol):
    """A model's files, in a folder or on the hub. Paths are relative, with forward slashes."""

    def has(self, name: str) -> bool:
        """Returns whether the model has this file. It downloads nothing."""

    def has_folder(self, subfolder: str) -> bool:
        """Returns whether the model has this folder. It downloads nothing."""

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the content of a JSON file, which it downloads if necessary."""


def model_config(files: ModelFiles) -> dict[str, Any]:
    """Returns a model's config.json, or nothing if it has none or is a diffusers pipeline."""
    if files.has("model_index.json") or not files.has("config.json"):
        return {}
    return files.read_json("config.json")


@dataclass(frozen=True)
class Recipe:
    """A deploy file that users run by its name. Its first line is a comment that sums it up."""

    path: Path
    extras: Mapping[str, str] = field(default_factory=dict)
    """By each extra that it needs, a distribution whose presence shows that extra is installed."""

    @property
    def name(self) -> str:
        """The name that users give as MODEL."""
        return self.path.stem


@dataclass(frozen=True, kw_only=True)
class Family:
    """Everything that omni knows about one family of models.

    Only `name`, `contract` and `title` are required. A diffusers pipeline or a causal language
    model runs on omni's own stages, so its family may be no more than a recipe.
    """

    name: str
    """The name of its entry point."""
    contract: str
    """The "major.minor" that it was written for. Write a literal, as for a `Backend`."""
    title: str
    """Its name for people to read."""
    recipes: Sequence[Recipe] = ()
    """`omni models` lists the families that have any."""

    recognize: Callable[[ModelFiles], Sequence[str]] | None = None
    """Returns the kinds of a model's stages, in order, or nothing for another family's model."""
    topologies: Mapping[str, Sequence[str | Mapping[str, Any]]] = field(default_factory=dict)
    """The names that a deploy file may give as its `pipeline`, and their stages. A stage is given
    by its kind, or by a mapping of its keys, with `kind` among them."""
    stages: Mapping[str, str] = field(default_factory=dict)
    """By kind, a reference to the `Stage` class that runs the models that it recognizes."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """By kind, a reference to a pydantic model of the deploy keys that only this family reads.
    Its module must import no torch."""

    seeded_checkpoint: str | None = None
    """A reference to a function that saves a tiny model with seeded weights in a given folder."""
    sample_request: str | None = None
    """A reference to a function that returns a small `Request` that the seeded checkpoint can
    serve. `omni conform --family` sends it. Without one, it sends a short prompt and no options."""

    # Each of the following is a reference to a table. The core merges all families' tables.
    # In a table's keys, a bare class name means a class of diffusers. Name any other class with
    # its module, as in "my_package.blocks.Block".
    fusions: str | None = None
    """By the name of a block's class, the patch that fuses it. By the name of an attention
    processor's class, how to read its rotary tables."""
    ulysses_plans: str | None = None
    """By the name of a transformer class, where its tokens are split among ranks."""
    tensor_plans: str | None = None
    """By the name of a module's class, how tensor parallelism divides its layers, where its own
    library does not say."""
    cfg_plans: str | None = None
    """By a pattern for pipeline class names, how they call the denoiser for guidance."""
    step_caches: str | None = None
    """By the name of a transformer class, what its structure does not say about step caches."""
    vae_adapters: str | None = None
    """By the name of a VAE class, its geometry and how it is tiled."""
    lora_converters: str | None = None
    """By the name of an adapter format, how files of that format are read."""
    pipeline_traits: str | None = None
    """By a pattern for pipeline class names, what their signatures do not say about them."""
    conformance_models: str | None = None
    """By name, the tiny models that `omni conform` runs on each backend."""
    benchmarks: Mapping[str, str] = field(default_factory=dict)
    """By "GROUP/SUITE", a reference to what it adds to `omni bench`. That is a new
    `bench.suite.Suite`, in any group; or, for a suite that exists, a workload for it to measure."""

    def __new__(cls, **keywords: object) -> Self:
        # Another contract may have other fields. Name the versions, not the first such field.
        if "contract" in keywords:
            check_contract(keywords["contract"])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "recipes", tuple(self.recipes))
        for key in self.benchmarks:
            group, _, suite = key.partition("/")
            if not group or not suite:
                raise ValueError(f'The benchmark {key!r} must be named as "GROUP/SUITE".')
        for declared in fields(self):
            value = getattr(self, declared.name)
            if isinstance(value, Mapping):
                object.__setattr__(self, declared.name, MappingProxyType(dict(value)))
