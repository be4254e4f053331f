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
    MemoryEstimate,
    OmniError,
    Picture,
    Platform,
    Progress,
    Request,
    Stage,
    StageSetup,
    StageSpec,
    Text,
)
from omni_core.checkpoints.find import open_model
from omni_core.config.deploy.resolved import StageConfig
from omni_core.families.pi05.checkpoint import Policy, check_policy, estimate_policy
from omni_core.families.pi05.keys import PolicyConfig
from omni_core.integrations.routing import route
from omni_core.media.images import read_image
from omni_core.options.action import ActionOptions

MAX_ASPECT = 32
_MAX_STATE_VALUE = 1e30
"""A larger number is not safely finite in float32."""


class ActionStage(Stage):
    """An ActionStage runs Pi0.5, which denoises a plan of a robot's next actions."""

    takes = (Text, Picture)
    makes = Actions
    options_model = ActionOptions

    def __init__(self, setup: StageSetup) -> None:
        config = StageConfig.from_spec(setup)
        self._cores = setup.cores
        self._policy = Policy(config.model or "", config.settings)
        self._policy.configure(PolicyConfig(**config.values.get("model_config") or {}))
        self._tokenizer_lock = threading.Lock()
        route(self._policy.model.to(setup.platform.device()), config.settings)
        self.components = {"model": self._policy.model}

    @classmethod
    def estimate_memory(cls, spec: StageSpec, platform: Platform) -> MemoryEstimate:
        config = StageConfig.from_spec(spec)
        estimate = partial(estimate_policy, settings=config.settings)
        return open_model(config.model or "", config.settings.revision, estimate)

    @classmethod
    def check_model(cls, spec: StageSpec) -> None:
        config = StageConfig.from_spec(spec)
        check = partial(check_policy, settings=config.settings)
        open_model(config.model or "", config.settings.revision, check)

    def check(self, request: Request) -> None:
        self._state_tensor(ActionOptions.parse(request.options).state)
        if request.upstream is None:
            self._instruction(request.prompt)
            self._camera_sources(request.input)

    def run(self, request: Request, emit: Callable[[Chunk], None]) -> None:
        model = self._policy.model
        options = ActionOptions.parse(request.options)
        inputs = self._model_inputs(request, options)
        steps = options.num_inference_steps or model.config.num_inference_steps
        noise_shape = (1, model.config.chunk_size, model.config.max_action_dim)
        step_numbers = count()

        def report_step(*_: object) -> None:
            with self._cores.aside():
                emit(Progress(step=next(step_numbers), total=steps * request.n))

        with model.register_forward_pre_hook(report_step):
            for sample in range(request.n):
                generator = torch.Generator("cpu").manual_seed(request.seed + sample)
                noise = torch.randn(noise_shape, generator=generator).to(model.device)
                with self._cores.turn(), torch.inference_mode():
                    actions = model.sample_actions(**inputs, noise=noise, num_steps=steps)
                values = self._policy.in_robot_units(actions[0].float().cpu())
                if not values.isfinite().all():
                    raise OmniError(f"Pi0.5 made NaN in {model.dtype}. Choose the dtype float32.")
                emit(Actions(sample=sample, values=values.numpy()))
        emit(Progress(step=next(step_numbers), total=steps * request.n))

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
        self._policy.model = None
        self.components = {}

    def _model_inputs(self, request: Request, options: ActionOptions) -> Any:
        pictures = [_read_picture(source) for source in self._camera_sources(request.input)]
        instruction = self._instruction(request.prompt)
        state = self._state_tensor(options.state)
        with self._tokenizer_lock:
            return self._policy.inputs(pictures, instruction, state)

    def _camera_sources(self, request_input: object) -> list[object]:
        """Returns the input as one picture for each camera, not yet decoded."""
        if isinstance(request_input, list | tuple):
            sources = list(request_input)
        else:
            sources = [] if request_input is None else [request_input]
        cameras = self._policy.cameras
        limit = self._policy.max_cameras
        if not 1 <= len(sources) <= limit:
            order = f", in the order {', '.join(cameras)}" if cameras else ""
            raise InputError(f"Give 1 to {limit} pictures, one for each camera{order}.")
        return sources

    def _instruction(self, prompt: str | None) -> str:
        """Checks a prompt, and returns it as text that the tokenizer can read."""
        text = (prompt or "").encode(errors="replace").decode()
        if not text.strip():
            raise InputError("There is no instruction. Say what to do, as the prompt.")
        with self._tokenizer_lock:
            tokens = self._policy.processor.tokenizer(text, add_special_tokens=False).input_ids
        limit = self._policy.max_tokens
        if len(tokens) > limit:
            raise InputError(f"The instruction has {len(tokens)} tokens. Shorten it to {limit}.")
        if self._policy.processor.image_token_id in tokens:
            raise InputError("The instruction has `<image>`, which the model reserves. Remove it.")
        return text

    def _state_tensor(self, state: Any) -> Tensor:
        """Checks the robot's state, and returns it as a batch of one."""
        try:
            values = np.asarray(state.tolist() if torch.is_tensor(state) else state)
        except ValueError:  # Its rows differ in length.
            values = np.zeros(0)
        if values.ndim == 2 and len(values) == 1:
            values = values[0]
        size = self._policy.state_size
        max_size = self._policy.processor.max_state_dim
        lengths = [size] if size else range(1, max_size + 1)
        is_numbers = values.ndim == 1 and len(values) in lengths and values.dtype.kind in "fiu"
        if not (is_numbers and abs(values.astype(float)).max() < _MAX_STATE_VALUE):
            raise InputError(
                f"`state` must be a list of {size or f'1 to {max_size}'} finite numbers: the "
                "robot's joints and gripper."
            )
        if size is None and abs(values.astype(float)).max() > 1:
            raise InputError(
                "This checkpoint has no statistics, so `state` must be normalised: from -1 to 1."
            )
        return torch.from_numpy(values.astype(np.float32))[None]


def _read_picture(source: object) -> Image.Image:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.shape[2:] != (3,) or not source.size:
            raise InputError("Give a picture's array as uint8 RGB, of shape [height, width, 3].")
        source = Image.fromarray(source)
    picture = read_image(source)
    if max(picture.size) > MAX_ASPECT * min(picture.size):
        raise InputError(f"A picture is {picture.size}. Crop it to {MAX_ASPECT}:1 at most.")
    return picture
