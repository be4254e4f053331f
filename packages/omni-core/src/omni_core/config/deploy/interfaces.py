"""Checks that each stage can read its inputs, and knows the options that it is given by default.

The same checks run twice: on what is known before any weights load, and on what the started stages
declare. Kinds of chunk are given by name, so that `omni plan` need not import torch.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from omni_core.config.deploy.resolved import StageConfig
from omni_core.options.checks import clean_options, whole_number
from omni_core.options.request import MAX_SEED
from omni_core.plugin.errors import InputError, unknown


@dataclass(frozen=True, kw_only=True)
class Interface:
    """An Interface says what a stage reads and makes. What is None is unknown, and not checked."""

    takes: Sequence[str] | None = None
    makes: Sequence[str] | None = None
    """The class of the chunks that it makes, and then that class's bases."""
    gives_hidden_states: bool = False
    """It also makes `Tensors` for a talker, when it is asked for audio."""
    options: Collection[str] | None = None
    """The request options that it reads."""


def mismatches(stages: Sequence[StageConfig], interfaces: Mapping[int, Interface]) -> Iterator[str]:
    """Yields each input that a stage cannot read, and each default option that it cannot take."""
    titles = {stage.stage_id: stage.title for stage in stages}
    for stage in stages:
        reader = interfaces[stage.stage_id]
        for producer_id in stage.inputs:
            producer = interfaces[producer_id]
            if reader.takes is None or not producer.makes:
                continue
            reads_hidden_states = producer.gives_hidden_states and list(reader.takes) == ["Tensors"]
            if set(producer.makes).isdisjoint(reader.takes) and not reads_hidden_states:
                yield (
                    f"{stage.title} takes {' or '.join(reader.takes)}, but its input, "
                    f"{titles[producer_id]}, makes {producer.makes[0]}. Change its `inputs`: a "
                    "stage reads the one before it, unless it has `inputs: []`."
                )
        try:
            _check_default_options(stage, reader.options)
        except InputError as error:
            yield f"{stage.sources.get('default_sampling_params', stage.title)}: {error}"


def _check_default_options(stage: StageConfig, known: Collection[str] | None) -> None:
    options = dict(stage.values.get("default_sampling_params") or {})
    seed = options.pop("seed", None)
    if seed is not None:
        whole_number("seed", seed, 0, MAX_SEED)
    for name in sorted(clean_options(options)):
        if known is not None and name not in known:
            raise unknown(f"key in the `default_sampling_params` of {stage.title}:", name, known)
