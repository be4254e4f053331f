"""Checks that each stage can read its inputs, and knows the options that it is given by default.

The same checks run twice: on what is known before any weights load, and on what the started stages
declare. Kinds of chunk are given by name, so that `omni plan` need not import torch.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from omni_core.config.deploy.resolved import StageConfig
from omni_core.options.checks import MAX_SEED, clean_options, whole_number
from omni_core.plugin.errors import InputError, unknown


@dataclass(frozen=True, kw_only=True)
class Interface:
    """What a stage reads and makes. Whatever is None is not known, and is not checked."""

    takes: Sequence[str] | None = None
    makes: Sequence[str] | None = None
    """Its kind of chunk, and then that kind's base classes."""
    thinks: bool = False
    """It also makes `Tensors` for a Talker, when it is asked for audio."""
    options: Collection[str] | None = None


def mismatches(stages: Sequence[StageConfig], interfaces: Mapping[int, Interface]) -> Iterator[str]:
    by_id = {stage.stage_id: stage for stage in stages}
    for stage in stages:
        reader = interfaces[stage.stage_id]
        for source_id in stage.inputs:
            source = interfaces[source_id]
            if reader.takes is None or source.makes is None:
                continue
            is_thought = source.thinks and list(reader.takes) == ["Tensors"]
            if not is_thought and set(source.makes).isdisjoint(reader.takes):
                yield (
                    f"{stage.title} takes {' or '.join(reader.takes)}, but its input, "
                    f"{by_id[source_id].title}, makes {source.makes[0]}. Change its `inputs`: a "
                    "stage reads the one before it, unless it has `inputs: []`."
                )
        try:
            _check_defaults(stage, reader.options)
        except InputError as error:
            yield f"{stage.sources.get('default_sampling_params', stage.title)}: {error}"


def _check_defaults(stage: StageConfig, known: Collection[str] | None) -> None:
    stated = dict(stage.values.get("default_sampling_params") or {})
    if (seed := stated.pop("seed", None)) is not None:
        whole_number("seed", seed, 0, MAX_SEED)
    names = clean_options(stated)
    if known is not None:
        for name in sorted(names.keys() - known):
            raise unknown(f"key in the `default_sampling_params` of {stage.title}:", name, known)
