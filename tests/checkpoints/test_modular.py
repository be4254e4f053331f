"""Modular pipelines that no family knows."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Omni, explain
from omni_core.api import InputError, Progress
from omni_core.families.stable_diffusion.seeded import sdxl
from support import models, single_files
from support.loras import save_lora

REQUEST = {"prompt": "a red cat", "num_inference_steps": 4, "width": 64, "height": 32}
INDEX = "modular_model_index.json"


def modular_of(pipeline, blocks):
    modular = blocks.init_pipeline()
    parts = {name: part for name, part in pipeline.components.items() if part is not None}
    modular.update_components(**{name: parts[name] for name in parts.keys() & modular.components})
    return modular


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modular")
    torch.manual_seed(0)
    modular_of(sdxl(1), diffusers.StableDiffusionXLAutoBlocks()).save_pretrained(str(folder))
    return folder


@pytest.fixture(scope="module")
def stock(folder):
    modular = diffusers.ModularPipeline.from_pretrained(str(folder))
    modular.load_components()

    def call(seed=5, scale=7.5, **changes):
        modular.guider = modular.guider.new(guidance_scale=scale)
        generator = torch.Generator().manual_seed(seed)
        return np.asarray(
            modular(**REQUEST | changes, generator=generator, output="images")[0], int
        )

    return call


@pytest.fixture(scope="module")
def omni(folder):
    with Omni(folder, platform="cpu") as omni:
        yield omni


def made(omni, **changes):
    return np.asarray(omni.generate(**REQUEST | changes, seed=5)[0].images, int)


def test_it_equals_stock_with_a_seed_for_each_sample_and_reports_its_steps(omni, stock):
    assert abs(made(omni, n=2) - [stock(5), stock(6)]).max() <= 1
    assert abs(made(omni, guidance_scale=2) - stock(scale=2)).max() <= 1
    assert abs(stock(scale=2) - stock()).max() > 2
    steps = [chunk.step for chunk in omni.stream(**REQUEST) if isinstance(chunk, Progress)]
    assert steps == [0, 1, 2, 3, 4]
    assert "cpu." in str(explain(omni))


def test_an_input_selects_the_blocks_that_edit(omni, stock):
    photo = Image.radial_gradient("L").resize((64, 32)).convert("RGB")
    expected = stock(image=photo, strength=0.5)
    assert abs(made(omni, input=photo, strength=0.5) - expected).max() <= 1
    (result,) = omni.generate("a cat", input=photo.resize((50, 37)), strength=0.1)
    assert result.images[0].size == (50, 37)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"strength": 0.5}, "would ignore `strength`"),
        ({"control_image": Image.new("RGB", (64, 32))}, "has no controlnet"),
        ({"prompt": "cat " * 200}, "reads only"),
        ({"steps": 3}, "Unknown option"),
    ],
)
def test_what_its_blocks_would_drop_is_refused(omni, changes, message):
    with pytest.raises(InputError, match=message):
        made(omni, **changes)


def test_a_part_may_lie_elsewhere_and_be_offloaded_but_may_not_be_missing(folder, stock, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "pipeline")
    shutil.move(moved / "vae", tmp_path / "vae")
    index = json.loads((moved / INDEX).read_text())
    index["vae"][2] |= {"pretrained_model_name_or_path": str(tmp_path / "vae"), "subfolder": ""}
    (moved / INDEX).write_text(json.dumps(index))
    with Omni(moved, offload="layer") as omni:
        assert abs(made(omni) - stock()).max() <= 1
    (tmp_path / "vae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(InputError, match="vae"):
        Omni(moved)


def test_components_replace_its_parts(folder, omni, tmp_path):
    modular = diffusers.ModularPipeline.from_pretrained(str(folder))
    modular.load_components()
    vae = single_files.ldm_vae(single_files.reseeded(modular.vae), "")
    single_files.reseeded(modular.unet).save_pretrained(tmp_path / "unet")
    components = {"vae": single_files.save(vae, tmp_path / "vae.sft"), "unet": tmp_path / "unet"}
    expected = modular(**REQUEST, generator=torch.Generator().manual_seed(5), output="images")
    with Omni(folder, components=components, offload="layer") as swapped:
        assert abs(made(swapped) - np.asarray(expected)).max() <= 1
    assert abs(made(omni) - np.asarray(expected)).max() > 2
    with pytest.raises(InputError, match="its class is UNet2DConditionModel"):
        Omni(folder, components={"vae": tmp_path / "unet"})


def test_blocks_of_its_own_need_trust(folder, tmp_path):
    shutil.copy(folder / INDEX, tmp_path)
    code = {"auto_map": {"ModularPipelineBlocks": "block.Mine"}}
    (tmp_path / "modular_config.json").write_text(json.dumps(code))
    with pytest.raises(InputError, match="--trust-remote-code"):
        Omni(tmp_path)


def test_a_loaded_one_makes_video():
    modular = modular_of(models.wan_pipeline(), diffusers.WanBlocks())
    request = REQUEST | {"width": 16, "height": 16, "num_frames": 5}
    (expected,) = modular(**request, generator=torch.Generator().manual_seed(5), output="videos")
    with Omni(modular) as omni:
        frames = np.asarray(omni.generate(**request, seed=5)[0].video.frames, int)
    assert abs(frames - expected * 255).max() <= 1


def test_a_later_omni_finds_the_cache_and_the_lora_of_a_loaded_one(tmp_path):
    modular = modular_of(models.wan_pipeline(), diffusers.WanBlocks())
    save_lora(lora := tmp_path / "ink.safetensors", {"transformer": modular.transformer})
    before = [weight.clone() for weight in modular.transformer.parameters()]
    with Omni(modular, lora=lora, cache="first_block_cache") as omni:
        assert omni.status()["stages"][0]["effective"]["cache_backend"] == "first_block_cache"
    assert not all(map(torch.equal, before, modular.transformer.parameters()))
    Omni(modular, lora=[]).close()
    assert all(map(torch.equal, before, modular.transformer.parameters()))
