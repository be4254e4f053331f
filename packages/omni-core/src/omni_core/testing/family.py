"""Checks a model family: its record, its recipes, and its stages on its seeded checkpoint."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from omni_core.api import OmniError, Request, Stage
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.plugin.errors import unknown
from omni_core.plugin.families import FAMILY_GROUP, InstalledFamily, TableName, installed_families
from omni_core.runtime.omni import Omni
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.stage_providers import plugin_provider, provider_of
from omni_core.testing.contract import imports_torch
from omni_core.testing.deadline import call_within
from omni_core.testing.models import SampleRequest
from omni_core.testing.stages import check_chain, stage_configs
from omni_core.testing.subject import NotExercisedError, Subject, counted, expect, failing_as

_LOAD_RECORD = """
import pkgutil
from importlib.metadata import entry_points
for entry in entry_points(group="omni.families", name=sys.argv[1]):
    for reference in entry.load().keys.values():
        pkgutil.resolve_name(reference)
"""
_FOREIGN_MODELS: dict[str, dict[str, Any]] = {
    "an empty folder": {},
    "a language model": {"config.json": {"model_type": "other", "architectures": ["ForCausalLM"]}},
    "a diffusers pipeline": {"model_index.json": {"_class_name": "OtherPipeline"}},
}


def family_named(name: str) -> InstalledFamily:
    """Returns an installed family, or raises an error that says why there is none of that name."""
    families = {family.record.name: family for family in installed_families()}
    if name in families:
        return families[name]
    if name in metadata.entry_points(group=FAMILY_GROUP).names:
        raise OmniError(f"The family {name!r} is installed, but not usable. See the warning above.")
    raise unknown("family", name, families)


def check_record(family: InstalledFamily, subject: Subject) -> str:
    """Checks that the record loads without torch, and that each kind it names has a stage."""
    record = family.record
    expect(not imports_torch(_LOAD_RECORD, record.name), "loading it or its keys imports torch")
    expect(record.title, "it has no title")
    stages = [stage for stages in record.topologies.values() for stage in stages]
    kinds = (stage if isinstance(stage, str) else stage["kind"] for stage in stages)
    named_kinds = {*record.keys, *kinds}
    for kind in sorted(named_kinds):
        has_stage = kind in record.stages or plugin_provider(kind) is not None
        expect(has_stage, f"it names the kind {kind!r}, for which there is no stage")
    expect(record.recognize or not record.stages, "it has stages, but recognizes no model")
    return f"contract {record.contract}, loaded without torch"


def check_references(family: InstalledFamily, subject: Subject) -> str:
    """Checks that each of the record's references imports, and is the right sort of thing."""
    record = family.record
    tables = list(filter(None, [getattr(record, name) for name in get_args(TableName)]))
    functions = list(filter(None, [record.seeded_checkpoint, record.sample_request]))

    def is_subclass(value: object, base: type) -> bool:
        return isinstance(value, type) and issubclass(value, base)

    for reference in record.stages.values():
        expect(is_subclass(family.load(reference), Stage), f"{reference} is not a Stage class")
    for reference in record.keys.values():
        is_model = is_subclass(family.load(reference), BaseModel)
        expect(is_model, f"{reference} is not a pydantic model")
    for reference in tables:
        expect(isinstance(family.load(reference), Mapping), f"{reference} is not a table")
    for reference in functions:
        expect(callable(family.load(reference)), f"{reference} is not a function")
    for reference in record.benchmarks.values():
        family.load(reference)
    references = [*record.stages, *record.keys, *record.benchmarks, *tables, *functions]
    return counted(len(references), "reference")


def check_recipes(family: InstalledFamily, subject: Subject) -> str:
    """Checks that each recipe resolves on this backend. It reads no model's files."""
    record = family.record
    if not record.recipes:
        raise NotExercisedError("it has no recipe")
    kinds = tuple(record.stages) or ("diffusion",)  # Assumed, in place of recognizing the model.
    for recipe in record.recipes:
        with failing_as(recipe.name):
            has_summary = recipe.path.read_text(encoding="utf-8").startswith("# ")
            expect(has_summary, "its first line is not a comment that sums it up")
            resolve_deployment(
                None, recipe.name, {}, subject.record, kinds_of=lambda *_: kinds, device_count=None
            )
    return ", ".join(recipe.name for recipe in record.recipes)


def check_recognition(family: InstalledFamily, subject: Subject) -> str:
    """Checks that the family claims its own checkpoint and no one else's."""
    recognize = family.record.recognize
    if recognize is None:
        raise NotExercisedError("it leaves its models to omni's own stages")
    for description, files in _FOREIGN_MODELS.items():
        with tempfile.TemporaryDirectory() as folder, failing_as(description):
            for name, content in files.items():
                Path(folder, name).write_text(json.dumps(content))
            expect(not open_model(folder, None, recognize), "the family claims it")
    with _seeded_checkpoint(family) as checkpoint:
        kinds = tuple(open_model(checkpoint, None, recognize))
        expect(kinds, "it does not recognize its own seeded checkpoint")
        expect(tuple(kinds_of(checkpoint)) == kinds, "another family claims its seeded checkpoint")
        for config in stage_configs(checkpoint, subject, {}):
            provider = provider_of(config)
            is_taken_over = config.kind in family.record.stages and provider.family != family
            expect(not is_taken_over, f"its {config.kind} stage would be {provider.describe()}")
    return f"its seeded checkpoint has the stages {', '.join(kinds)}"


def check_stages(family: InstalledFamily, subject: Subject) -> str:
    """Checks the stages that run the family's seeded checkpoint."""
    with _seeded_checkpoint(family) as checkpoint:
        return check_stages_on(checkpoint, family, subject)


def check_stages_on(model: str, family: InstalledFamily, subject: Subject) -> str:
    """Checks each of a model's stages alone, and then all of them together through `Omni`."""
    sample: Request | None = None
    if family.record.sample_request is not None:
        sample = family.load(family.record.sample_request)()
        expect(isinstance(sample, Request), "its `sample_request` did not return a Request")
    settings = sample.settings if isinstance(sample, SampleRequest) else {}
    configs = stage_configs(model, subject, settings)
    is_claimed = any(provider_of(config).family == family for config in configs)
    expect(is_claimed or not family.record.stages, "none of the family's stages runs this model")
    request, stage_names = check_chain(configs, sample, subject)

    def generate() -> None:
        options: Mapping[str, Any] = request.options
        with Omni(model, platform=subject.record.name, **settings) as omni:
            omni.generate(request.prompt, input=request.input, seed=request.seed, **options)

    with failing_as("through Omni"):
        call_within(subject.timeout, generate)
    return ", ".join(stage_names)


@contextmanager
def _seeded_checkpoint(family: InstalledFamily) -> Iterator[str]:
    reference = family.record.seeded_checkpoint
    if reference is None:
        expect(not family.record.stages, "it has stages, but no `seeded_checkpoint` to run them on")
        raise NotExercisedError("it has no seeded checkpoint")
    with tempfile.TemporaryDirectory() as folder:
        family.load(reference)(Path(folder))
        yield folder
