"""The action stage: pictures, a robot's state and an instruction in, its next actions out."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_core.api import (
    Actions,
    Chunk,
    InputError,
    OmniError,
    Picture,
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.pi05.checkpoint import Policy, check_policy
from omni_core.integrations.routing import route
from omni_core.kernels.selection import selector_of
from omni_core.media.images import read_image
from omni_core.plugin.errors import unknown

MAX_CAMERAS = 8
MAX_ASPECT = 32


class ActionStage(Stage):
    takes = (Text, Picture)
    makes = Actions
    options = ("state", "num_inference_steps")

    def __init__(self, setup: StageSetup) -> None:
        config, selector, cores = StageConfig.from_spec(setup), selector_of(setup), setup.cores
        if (config.values.get("max_num_seqs") or 1) > 1:
            raise InputError("An action stage runs one request at a time. Remove `max_num_seqs`.")
        self._cores, self._policy = cores, Policy(config.model or "", config.settings)
        self._tokenizing = threading.Lock()
        route(self._policy.model.to(selector.platform.device()), config.settings)
        self.components = {"model": self._policy.model}

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_policy, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        for name in request.options.keys() - set(self.options):
            raise unknown("option for actions:", name, self.options)
        self._state(request.options.get("state"))
        if request.upstream is None:
            self._instruction(request.prompt)
            self._cameras(request.input)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        model, inputs = self._policy.model, self._inputs(request)
        steps: Any = request.options.get("num_inference_steps", model.config.num_inference_steps)
        shape, done = (1, model.config.chunk_size, model.config.max_action_dim), count()

        def pause(*_: object) -> None:
            self._report(emit, next(done), steps * request.n)

        with model.register_forward_pre_hook(pause):
            for sample in range(request.n):
                generator = torch.Generator("cpu").manual_seed(request.seed + sample)
                noise = torch.randn(shape, generator=generator).to(model.device)
                with self._cores.turn(), torch.inference_mode():
                    made = model.sample_actions(**inputs, noise=noise, num_steps=steps)
                values = self._policy.in_robot_units(made[0].float().cpu())
                if not values.isfinite().all():
                    raise OmniError(f"Pi0.5 made NaN in {model.dtype}. Choose the dtype float32.")
                emit(Actions(sample=sample, values=values.numpy()))
        emit(Progress(step=next(done), total=steps * request.n))

    def effective(self) -> Mapping[str, Any]:
        policy = self._policy
        return {
            "dtype": str(policy.model.dtype).removeprefix("torch."),
            "device": policy.model.device.type,
            "cameras": policy.cameras,
            "state_size": policy.state_size,
            "action_shape": [policy.model.config.chunk_size, policy.width],
            "action_units": "normalised" if policy.action_size is None else "robot",
        }

    def close(self) -> None:
        self._policy.model, self.components = None, {}

    def _report(self, emit: Callable[[Chunk], None], step: int, total: int) -> None:
        with self._cores.aside():
            emit(Progress(step=step, total=total))

    def _inputs(self, request: Request) -> Any:
        pictures = list(map(_picture, self._cameras(request.input)))
        text, state = self._instruction(request.prompt), self._state(request.options.get("state"))
        with self._tokenizing:
            return self._policy.inputs(pictures, text, state)

    def _cameras(self, given: object) -> list[object]:
        sources = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        most = len(names := self._policy.cameras) or MAX_CAMERAS
        if not 1 <= len(sources) <= most:
            order = f", in the order {', '.join(names)}" * bool(names)
            raise InputError(f"Give 1 to {most} pictures, one for each camera{order}.")
        return sources

    def _instruction(self, prompt: str | None) -> str:
        text, most = (prompt or "").encode(errors="replace").decode(), self._policy.max_tokens
        if not text.strip():
            raise InputError("There is no instruction. Say what to do, as the prompt.")
        tokenizer = self._policy.processor.tokenizer
        with self._tokenizing:
            tokens = tokenizer(text, add_special_tokens=False).input_ids
        if len(tokens) > most:
            raise InputError(f"The instruction has {len(tokens)} tokens. Shorten it to {most}.")
        if self._policy.processor.image_token_id in tokens:
            raise InputError("The instruction has `<image>`, which the model reserves. Remove it.")
        return text

    def _state(self, given: Any) -> Tensor:
        size, most = self._policy.state_size, self._policy.processor.max_state_dim
        wanted = f"`state` must be a list of {size or f'1 to {most}'} finite numbers"
        try:
            values = np.asarray(given.tolist() if torch.is_tensor(given) else given)
        except ValueError:
            values = np.zeros(0)
        values = values[0] if values.ndim == 2 and len(values) == 1 else values
        fits = values.ndim == 1 and (len(values) == size if size else 1 <= len(values) <= most)
        if not (fits and values.dtype.kind in "fiu" and abs(values.astype(float)).max() < 1e30):
            raise InputError(f"{wanted}: the robot's joints and gripper.")
        if size is None and abs(values.astype(float)).max() > 1:
            raise InputError(
                "This checkpoint has no statistics, so `state` must be normalised: from -1 to 1."
            )
        return torch.from_numpy(values.astype(np.float32))[None]


def _picture(source: object) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise InputError("Give a picture's array as uint8 RGB, of shape [height, width, 3].")
        source = Image.fromarray(source)
    picture = read_image(source)
    if max(picture.size) > MAX_ASPECT * min(picture.size):
        raise InputError(f"A picture is {picture.size}. Crop it to {MAX_ASPECT}:1 at most.")
    return picture
