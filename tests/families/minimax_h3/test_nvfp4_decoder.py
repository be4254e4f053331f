"""FastVideo's NVFP4 decoder file, written here from its description, beside the stock VAE."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from omni_core import Omni
from omni_core.api import InputError
from omni_core.cli import main
from omni_core.families.minimax_h3 import seeded
from omni_core.families.minimax_h3.nvfp4_decoder import FILE_NAME, FORMAT
from support import h3
from support.quantized import quantized_layers

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = h3.SMALL | {"num_inference_steps": 2}
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LAYER = "decoder.transformer_blocks.0.attn.to_q"


def packed(weight):
    """Returns a layer's tensors in the file, and the matrix that they stand for."""
    rows, columns = weight.shape[0], weight.shape[1] // 16
    divisor = 448 * 6 / weight.abs().max()
    groups = weight.view(rows, columns, 16) * divisor
    scales = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn)
    levels = ((groups / scales.float()).abs()[..., None] - LEVELS).abs().argmin(-1)
    codes = (levels + 8 * (groups < 0)).flatten(1).byte()

    across = -(-columns // 4)
    tiled = torch.zeros(-(-rows // 128) * across * 512, dtype=torch.uint8)
    r, c = torch.arange(rows)[:, None], torch.arange(columns)
    places = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    tiled[places] = scales[..., 0].view(torch.uint8)
    tensors = {
        "packed_weight": codes[:, 0::2] | codes[:, 1::2] << 4,
        "weight_inv_scale": tiled.view(-1, 4 * across),
        "weight_global_sf": divisor,
        "input_amax": torch.tensor(3.0),
    }
    return tensors, (groups.sign() * LEVELS[levels] * scales.float() / divisor).flatten(1)


def save_decoder(folder, path, depth):
    """Writes a student of the model's decoder, and returns its weights in floats."""
    torch.manual_seed(0)
    tensors, floats = {}, {}
    for name, weight in load_file(folder / "vae/diffusion_pytorch_model.safetensors").items():
        block = re.search(r"transformer_blocks\.(\d+)", name)
        if not name.startswith(("decoder.", "post_quant")) or (block and int(block[1]) >= depth):
            continue
        floats[name] = weight + 0.02 * torch.randn_like(weight)
        if block and weight.dim() == 2:
            parts, floats[name] = packed(floats[name])
            tensors |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        else:
            tensors[name] = floats[name]
    description = {"block_size": 16, "rotation_group": None, "student_layers": depth}
    save_file(tensors, path, {"format": FORMAT, "nvfp4_metadata": json.dumps(description)})
    return floats


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # At this width, the scales take several tiles each way.
    return seeded.save(tmp_path_factory.mktemp("h3"), width=64, references=False)


@pytest.mark.parametrize(
    ("depth", "settings"), [(2, {}), (1, {"offload": "layer", "vae_tiling": "on"})]
)
def test_it_decodes_as_the_stock_vae_with_the_same_weights(folder, tmp_path, depth, settings):
    floats = save_decoder(folder, tmp_path / FILE_NAME, depth)
    stock = seeded.load_stock(folder)
    original = h3.expected(stock, **SMALL)
    del stock.vae.decoder.transformer_blocks[depth:]
    assert not stock.vae.load_state_dict(floats, strict=False).unexpected_keys

    source = tmp_path / FILE_NAME if settings else {"model": str(tmp_path)}
    with Omni(folder, video_vae_decoder=source, **settings) as omni:
        ours = h3.made(omni.generate(h3.PROMPT, seed=1, **SMALL)[0])
        layers = quantized_layers(omni).values()
        assert [layer.format_name for layer in layers] == ["nvfp4"] * 6 * depth
    assert h3.agree(ours, h3.expected(stock, **SMALL))
    assert not h3.agree(ours, original)


def test_the_plan_counts_the_packed_weights(folder, tmp_path, capsys):
    save_decoder(folder, tmp_path / FILE_NAME, 2)

    def weight_bytes(*flags):
        assert main(["plan", str(folder), "--json", *flags]) == 0
        (stage,) = json.loads(capsys.readouterr().out)["stages"]
        return stage["weight_bytes"]

    matrices = 2 * (4 + 8 + 4) * 64 * 64
    saved = weight_bytes() - weight_bytes("--video-vae-decoder", str(tmp_path))
    assert saved == pytest.approx(matrices * (4 - 4.5 / 8), rel=0.03)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"format": "fastvideo_h3_decoder_nvfp4_deploy_v1"}, "is not in the format"),
        ({}, {"nvfp4_metadata": "[1"}, "`nvfp4_metadata`"),
        ({}, {"nvfp4_metadata": '{"rotation_group": 16}'}, "`rotation_group`"),
        ({f"{LAYER}.weight_global_sf": None}, {}, "lacks one of its scales"),
        ({f"{LAYER}.weight_global_sf": torch.tensor(0.0)}, {}, "is 0.0"),
        ({f"{LAYER}.weight_inv_scale": torch.zeros(64, 4).byte()}, {}, "do not fit its codes"),
        ({f"{LAYER}.pre_scale": torch.ones(64)}, {}, "no place for 1 of its tensors"),
        ({"decoder.proj_in.bias": None}, {}, "lacks 1 of the model's tensors"),
        ({"decoder.transformer_blocks.2.scale1": torch.ones(64)}, {}, "no place for"),
    ],
)
def test_a_wrong_file_is_refused_at_start_up(folder, tmp_path, tensors, metadata, message):
    save_decoder(folder, tmp_path / FILE_NAME, 2)
    changed = load_file(tmp_path / FILE_NAME) | tensors
    kept = {name: tensor for name, tensor in changed.items() if tensor is not None}
    header = {"format": FORMAT, "nvfp4_metadata": "{}"} | metadata
    save_file(kept, tmp_path / "wrong.safetensors", header)
    with pytest.raises(InputError, match=message):
        Omni(folder, video_vae_decoder=tmp_path / "wrong.safetensors")
