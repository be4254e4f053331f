"""Opens a model's stages as the runtime would, and checks a backend's own stages."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import torch

from omni_core.api import Chunk, Cores, InputError, Request, Stage, Tensors
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import StageConfig
from omni_core.kernels.tolerances import tolerance
from omni_core.options.checks import clean_options
from omni_core.runtime.executors.local import gather_upstream
from omni_core.runtime.recognition import kinds_of
from omni_core.runtime.stage_loading import open_stage
from omni_core.runtime.stage_providers import StageProvider, plugin_provider, provider_of
from omni_core.testing.deadline import TimedStage
from omni_core.testing.outputs import output_difference
from omni_core.testing.pipelines import tiny_llama, tiny_unet
from omni_core.testing.stage_contract import check_stage, run_stage
from omni_core.testing.subject import (
    NotExercisedError,
    Subject,
    UnavailableError,
    expect,
    failing_as,
)

_MIN_TOLERANCE = 1e-2  # Pictures are rounded to 8 bits, and rounding errors grow from step to step.
_SAMPLE_RATE = 16_000
_PROMPT = "a red cat"


def stage_configs(
    model: str, subject: Subject, settings: Mapping[str, object]
) -> Sequence[StageConfig]:
    """Returns the resolved settings of a model's stages on the backend under test."""
    return resolve_deployment(
        model, None, settings, subject.record, kinds_of=kinds_of, device_count=None
    ).stages


def _generic_request(kind: str, stage: Stage) -> Request:
    """Returns a small request that a stage of this kind should take, whatever its model."""
    options: dict[str, object] = {}
    if kind == "transcribe":
        one_second = np.sin(np.arange(_SAMPLE_RATE, dtype=np.float32) / 10)
        return Request(seed=0, input=(one_second, _SAMPLE_RATE))
    if kind == "diffusion":
        options = {"num_inference_steps": 2}
    elif kind == "text":
        options = {"max_tokens": 4, "temperature": 1.0}
    without_prompt = Request(seed=0, options=options)
    # Only the stage knows whether its model reads a prompt.
    with failing_as("a good request"), suppress(InputError):
        stage.check(without_prompt)
        return without_prompt
    return replace(without_prompt, prompt=_PROMPT)


def check_chain(
    configs: Sequence[StageConfig], request: Request | None, subject: Subject
) -> tuple[Request, list[str]]:
    """Checks each stage in turn, on the output of those before it.

    Returns the request, which is a generic one if none was given, and the stages' class names.
    """
    with ExitStack() as stack:
        stages = {}
        for config in configs:
            with failing_as(config.title):
                stages[config.stage_id] = stack.enter_context(closing(_open(config, subject)))
        if request is None:
            first = configs[0]
            request = _generic_request(first.kind or "", stages[first.stage_id])
        outputs: dict[int, list[Chunk]] = {}
        for config in configs:
            stage = stages[config.stage_id]
            downstream = [stages[c.stage_id] for c in configs if config.stage_id in c.inputs]
            stage_request = _request_for(stage, config, downstream, request, outputs)
            with failing_as(config.title):
                outputs[config.stage_id] = check_stage(
                    stage, stage_request, _tolerance(subject), is_only_stage=len(configs) == 1
                )
    return request, [stage.class_name for stage in stages.values()]


def check_backend_stage(kind: str, subject: Subject) -> str:
    """Checks the backend's stage of one kind, on a tiny model with seeded weights."""
    if kind not in TINY_CHECKPOINTS:
        raise UnavailableError(f"conformance has no tiny {kind} model. Give one with --model.")
    with tempfile.TemporaryDirectory() as folder:
        torch.default_generator.manual_seed(0)
        TINY_CHECKPOINTS[kind](Path(folder))
        return check_backend_stage_on(folder, subject)


def check_backend_stage_on(model: str, subject: Subject) -> str:
    """Checks the backend's stage on a model, and compares it with omni's own stage of that kind."""
    config = stage_configs(model, subject, {})[0]
    kind = config.kind or ""
    if kind not in subject.record.stages or provider_of(config).family is not None:
        raise NotExercisedError(f"the backend has no {kind} stage that runs this model")
    with closing(_open(config, subject)) as stage:
        request = _request_for(stage, config, [], _generic_request(kind, stage), {})
        output = check_stage(stage, request, _tolerance(subject))

    stock_provider = plugin_provider(kind)
    if stock_provider is None:
        return f"{stage.class_name} keeps the contract"
    with closing(_open(config, subject, stock_provider)) as stock:
        if type(stock.inner) is type(stage.inner):
            raise NotExercisedError(
                "it left this model to omni's stage. Give another with --model."
            )
        fault = output_difference(output, run_stage(stock, request), _tolerance(subject))
    expect(fault is None, f"it disagrees with omni's own stage: {fault}")
    return f"{stage.class_name} keeps the contract, and agrees with omni's own stage"


def _open(
    config: StageConfig, subject: Subject, provider: StageProvider | None = None
) -> TimedStage:
    load = partial(open_stage, config, subject.selector, Cores(), None, provider)
    return TimedStage(load, subject.timeout)


def _tolerance(subject: Subject) -> float:
    return max(_MIN_TOLERANCE, 2 * tolerance(subject.dtype))


def _request_for(
    stage: Stage,
    config: StageConfig,
    downstream: Sequence[Stage],
    request: Request,
    outputs: Mapping[int, Sequence[Chunk]],
) -> Request:
    """Returns one stage's share of a request: its options, and what the stages before it made."""
    options: dict[str, object] = {}
    if not stage.reads_own_defaults:
        options.update(config.values.get("default_sampling_params") or {}, seed=None)
    for name, value in request.options.items():
        if stage.options is None or name in stage.options:
            options[name] = value
    options = clean_options(options)
    feeds_tensors = any(later.takes == (Tensors,) for later in downstream)
    if feeds_tensors and "modalities" in (stage.options or ()):
        options["modalities"] = ("text", "audio")  # This makes a text stage give hidden states.
    if not config.inputs:
        return Request(
            seed=request.seed, prompt=request.prompt, input=request.input, options=options
        )

    upstream = []
    for source in config.inputs:
        upstream += [chunk for chunk in outputs[source] if isinstance(chunk, stage.takes)]
    streamed = Request(seed=request.seed, options=options, upstream=tuple(upstream))
    return streamed if stage.streams_input else gather_upstream(streamed, tuple(upstream))


def _save_diffusion_model(folder: Path) -> None:
    from diffusers import DDIMPipeline, DDIMScheduler

    DDIMPipeline(tiny_unet(), DDIMScheduler()).save_pretrained(folder)


def _save_text_model(folder: Path) -> None:
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocabulary = ["<unk>", "<s>", "</s>", " ", *ascii_lowercase]
    letters = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges=[]))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>").save_pretrained(folder)
    tiny_llama(len(vocabulary)).save_pretrained(folder)


TINY_CHECKPOINTS: dict[str, Callable[[Path], None]] = {
    "diffusion": _save_diffusion_model,
    "text": _save_text_model,
}
"""For each kind of stage that has one, a function that saves a tiny model in a folder."""
