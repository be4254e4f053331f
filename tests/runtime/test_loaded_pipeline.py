"""`Omni` and `serve`, given a pipeline that their user has loaded."""

import asyncio
import copy
import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from omni_core import Omni, explain, optimize, serve
from omni_core.api import InputError, Progress
from support import models, pipelines, python
from support.families import http
from support.loras import save_lora
from support.runtime import eventually

OPTIONS = {"num_inference_steps": 2}


def stock(pipeline, **options):
    generator = torch.Generator().manual_seed(3)
    return np.asarray(pipeline("a cat", generator=generator, **OPTIONS, **options).images[0], int)


def made(omni, **options):
    return np.asarray(omni.generate("a cat", seed=3, **OPTIONS, **options)[0].images[0], int)


def test_it_runs_the_pipeline_as_its_user_left_it_and_asks_no_hub(monkeypatch):
    pipeline = models.stable_diffusion_pipeline()
    pipeline.register_to_config(_name_or_path="someone/private-model")
    pipeline.enable_freeu(0.9, 0.2, 1.5, 1.6)
    expected = stock(pipeline)
    monkeypatch.setattr("omni_core.checkpoints.hub.list_repository", pytest.fail)
    with Omni(pipeline) as omni:
        assert abs(made(omni) - expected).max() <= 1
        assert omni.status()["stages"][0]["model"] == "someone/private-model"
        assert "cpu." in str(explain(omni))
        (ack,) = omni.sleep(level=2)
        assert ack.metadata["level"] == 1
        omni.wake_up()
        assert abs(made(omni) - expected).max() <= 1
    assert abs(stock(pipeline) - expected).max() <= 1


def test_it_keeps_the_lora_of_optimize_and_leaves_no_requests_behind(tmp_path):
    pipeline = models.stable_diffusion_pipeline()
    mine, theirs = (str(tmp_path / f"{name}.safetensors") for name in ("mine", "theirs"))
    for seed, path in enumerate((mine, theirs)):
        save_lora(path, {"unet": pipeline.unet}, seed)
    plain = stock(pipeline)
    styled = stock(optimize(pipeline, lora=mine))
    assert abs(styled - plain).max() > 2
    with Omni(pipeline) as omni:
        assert abs(made(omni, lora=[]) - plain).max() <= 1
        assert abs(made(omni) - styled).max() <= 1
        assert abs(made(omni, lora=theirs) - styled).max() > 2
    assert abs(stock(pipeline) - styled).max() <= 1


def test_a_subclass_takes_the_options_that_it_passes_on():
    class Styled(diffusers.StableDiffusionPipeline):
        def __call__(self, prompt, *args, style="red", **kwargs):
            return super().__call__(f"{prompt} {style}", *args, **kwargs)

    class Deaf(diffusers.StableDiffusionPipeline):
        def __call__(self, prompt, **kwargs):
            return super().__call__(prompt)

    parts = models.stable_diffusion_pipeline().components
    expected = stock(Styled(**parts), style="dog", guidance_scale=3)
    with Omni(Styled(**parts)) as omni:
        assert abs(made(omni, style="dog", guidance_scale=3) - expected).max() <= 1
    with Omni(Deaf(**parts)) as omni, pytest.raises(InputError, match="Unknown option"):
        made(omni)


def test_its_users_hook_sees_the_pipeline_itself_and_one_sample_at_a_time():
    pipeline = models.stable_diffusion_pipeline()
    seen = []

    def note(_, args):  # As a step cache from another library does.
        seen.append((len(args[0]), len(pipeline.scheduler.timesteps)))

    pipeline.unet.register_forward_pre_hook(note)
    with Omni(pipeline) as omni:
        made(omni, n=2)
    assert seen == [(2, 2)] * 4


def test_it_leaves_training_mode_and_has_one_omni_until_that_is_closed():
    pipeline = models.stable_diffusion_pipeline()
    pipeline.unet.mid_block.resnets[0].dropout.p = 0.9
    expected = stock(pipeline)
    pipeline.unet.train()
    with Omni(pipeline) as omni:
        assert abs(made(omni) - expected).max() <= 1
        with pytest.raises(InputError, match="Another Omni"):
            Omni(diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components))
    assert (pipeline.unet.training, pipeline.vae.training) == (True, False)
    pipeline.unet = torch.compile(pipeline.unet, backend="eager")
    with Omni(pipeline) as omni, torch.compiler.set_stance("force_eager"):
        assert abs(made(omni) - expected).max() <= 1


def test_a_cancelled_request_leaves_nothing_in_a_cache_of_diffusers():
    pipeline = pipelines.flux_pipeline()
    pipeline.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100))
    size = {"width": 32, "height": 32, "max_sequence_length": 16}
    expected = stock(pipeline, **size)
    with Omni(pipeline) as omni:
        stream = omni.stream("a dog", num_inference_steps=900, **size)
        next(chunk for chunk in stream if isinstance(chunk, Progress) and chunk.step)
        stream.close()
        assert abs(made(omni, **size) - expected).max() <= 1


def test_it_takes_offload_quantization_and_a_deploy_file(tmp_path):
    pipeline = pipelines.flux_pipeline()
    size = {"width": 32, "height": 32, "max_sequence_length": 16}
    expected = stock(optimize(copy.deepcopy(pipeline), quantization="int8"), **size)
    deploy = tmp_path / "deploy.yaml"
    deploy.write_text(json.dumps({"stages": [{"stage_id": 0, "default_sampling_params": size}]}))
    for _ in range(2):  # The second finds it quantized and offloaded, as a restart would.
        with Omni(pipeline, deploy=deploy, offload="layer", quantization="int8") as omni:
            assert abs(made(omni) - expected).max() <= 1
            assert "layer offload" in str(explain(omni))
            assert "int8" in str(explain(omni))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distributed_executor_backend": "mp"}, "only in this process.*save_pretrained"),
        ({"dtype": "bfloat16"}, "torch_dtype=torch.bfloat16"),
        ({"variant": "fp16"}, "`variant` cannot change.*from_pretrained"),
        ({"components": {"vae": "other"}}, "`components` cannot change"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        Omni(models.ddpm_pipeline(), **settings)


def test_a_model_that_is_no_pipeline_or_that_another_library_moves_is_refused():
    pipeline = models.ddpm_pipeline()
    with pytest.raises(InputError, match=r"For a UNet2DModel, use optimize\(\)"):
        Omni(pipeline.unet)
    pipeline.unet.enable_layerwise_casting(torch.float16, torch.float32)
    with pytest.raises(InputError, match="give `offload` to Omni"):
        Omni(pipeline)


def test_serve_tells_a_notebook_to_use_a_thread():
    async def cell():
        serve("someone/model", port=0)

    with pytest.raises(InputError, match=r"threading\.Thread"):
        asyncio.run(cell())


def test_a_job_that_the_closing_of_its_omni_stops_is_kept_for_the_next_server(tmp_path):
    body = {"prompt": "a cat", "size": "16x16", "num_frames": 5, "num_inference_steps": 900}
    with Omni(models.wan_pipeline()) as omni, http(omni, tmp_path) as client:
        url = f"/v1/videos/{client.post('/v1/videos', json=body).json()['id']}"
        eventually(lambda: omni._stage._batcher.busy.locked() and client.app.state.jobs._running)
        omni.close()
        eventually(lambda: not client.app.state.jobs._running)
        assert client.get(url).json()["status"] in ("queued", "in_progress")


def test_it_is_served_from_python_until_it_is_closed_or_signalled(tmp_path):
    source = """
import base64, io, os, signal, socket, sys, threading
import numpy as np, openai, torch
from PIL import Image
from omni_core import Omni, serve
from support import models
from support.runtime import eventually

pipeline = models.stable_diffusion_pipeline()
generator = torch.Generator().manual_seed(3)
expected = pipeline("a cat", num_inference_steps=2, generator=generator).images[0]
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
errors = []
pipeline.check_inputs = lambda prompt, *_: print(f"A library prints {prompt}.")

def ask():
    eventually(lambda: not socket.socket().connect_ex(("127.0.0.1", port)))
    with openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key") as client:
        more = {"seed": 3, "num_inference_steps": 2}
        (answer,) = client.images.generate(model="mine", prompt="a cat", extra_body=more).data
    image = Image.open(io.BytesIO(base64.b64decode(answer.b64_json)))
    errors.append(int(abs(np.asarray(image, int) - expected).max()))

settings = {"port": port, "api_key": "key", "served_model_name": "mine"}
with Omni(pipeline) as omni:
    server = threading.Thread(target=serve, args=[omni], kwargs=settings)
    server.start()
    ask()
    print("The program's own output is whole.")
    assert omni._runtime.pools[0].limits.max_queued_requests == 256
server.join()

def ask_and_stop():
    ask()
    os.kill(os.getpid(), signal.SIGTERM)

threading.Thread(target=ask_and_stop).start()
serve(pipeline, offload="layer", **settings)
print(len(errors), max(errors) <= 1)
"""
    tests = str(Path(__file__).parents[1])
    output = python(source, XDG_STATE_HOME=str(tmp_path), PYTHONPATH=tests)
    said = [line for line in output.splitlines() if not line.startswith("http://")]
    assert said == ["The program's own output is whole.", "2 True"]
