"""Textual inversions give stock diffusers' pictures. All the weights are seeded stand-ins."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from omni_core import Omni
from omni_core.checkpoints.textual_inversion import read_words, teach
from omni_core.cli import main
from omni_core.config.adapters import TextualInversion
from omni_core.families.flux import seeded as flux_seeded
from omni_core.families.stable_diffusion import seeded as sd_seeded
from omni_core.plugin import InputError
from omni_core.testing import seeded
from omni_core.weights.quantized.layers import QuantizedEmbedding
from omni_core.weights.quantized.methods import quantize
from support import models
from support.adapters import distance, omni_pictures, stock_pictures
from support.command import generate
from support.hub import mock_hub

pytestmark = pytest.mark.filterwarnings("ignore")


def vectors(count, seed, width=seeded.TEXT_WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def write(path, tensors):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path


def stable_diffusion(size):
    encoder, tokenizer = seeded.clip_encoder()
    parts = models.stable_diffusion_pipeline().components
    parts |= {"text_encoder": encoder, "tokenizer": tokenizer}
    return diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeded.save_pipeline(stable_diffusion, tmp_path_factory.mktemp("sd"))


def taught(folder, **words):
    """A stock pipeline that knows each word as `<word>`. A pair is for two encoders."""
    stock = diffusers.DiffusionPipeline.from_pretrained(folder)
    for word, tensors in words.items():
        for suffix, tensor in zip(("", "_2"), tensors, strict=False):
            parts = {name: getattr(stock, name + suffix) for name in ("tokenizer", "text_encoder")}
            stock.load_textual_inversion({f"<{word}>": tensor}, **parts)
    return stock


def test_files_as_each_tool_saves_them(folder, tmp_path, monkeypatch):
    a, b, c, d, e = (vectors(count, count) for count in (3, 2, 4, 1, 5))
    a1111 = {"string_to_token": {"*": 265}, "name": "other", "step": 9, "sd_checkpoint": None}
    old = {"string_to_token": {"*": torch.tensor(265)}}
    files = [
        write(tmp_path / "EasyNegative.safetensors", {"emb_params": a.clone()}),
        write(tmp_path / "bad-hands.pt", a1111 | {"string_to_param": {"*": nn.Parameter(b)}}),
        write(tmp_path / "bad.pt", old | {"string_to_param": nn.ParameterDict({"*": c})}),
        "concepts/toy",
        {"path": write(tmp_path / "x.safetensors", {"<y>": e}), "token": "my style"},
    ]
    write(tmp_path / "toy/learned_embeds.bin", {"<cat-toy>": d[0]})
    stock = taught(folder, a=[a], b=[b], c=[c], d=[d], e=[e])
    expected = stock_pictures(stock, "a <d> in <e> badly", negative_prompt="<a> <b> <c> <a>")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.publish("concepts/toy", tmp_path / "toy")
        omni = Omni(folder, textual_inversion=files, allow_pickle=True, offload="layer")
    with omni:
        negative = "easynegative bad-hands bad embedding:EasyNegative"
        found = omni_pictures(omni, "a <cat-toy> in My Style badly", negative_prompt=negative)
        assert distance(found, expected) <= 1
        plain = omni_pictures(omni)
        assert distance(plain, stock_pictures(stock)) <= 1 < distance(plain, found)

        # The word does not fit at the end of the first chunk, so all of it starts the second.
        first = " ".join("a" * (stock.tokenizer.model_max_length - 4))
        chunks = [stock.encode_prompt(text, "cpu", 1, False)[0] for text in (first, "<e> b")]
        embeddings = {"prompt_embeds": torch.cat(chunks, 1), "guidance_scale": 1.0}
        found = omni_pictures(omni, f"{first} my style b", guidance_scale=1.0)
        assert distance(found, stock_pictures(stock, None, **embeddings)) <= 1


def test_sdxl_through_the_command_with_quantized_encoders_in_16_bits(tmp_path):
    folder = seeded.save_pipeline(sd_seeded.sdxl, tmp_path / "sdxl")
    a, b, c, d = (vectors(2, seed) for seed in range(4))
    write(file := tmp_path / "ink.safetensors", {"clip_l": a, "clip_g": b})
    write(tmp_path / "toy/learned_embeds.safetensors", {"<toy>": c})
    write(tmp_path / "toy/learned_embeds_2.safetensors", {"<toy>": d})
    stock = taught(folder, a=[a, b], b=[c, d])
    expected = stock_pictures(stock, "<a> <b>")
    flags = "--textual-inversion", file, "--textual-inversion", tmp_path / "toy", "--seed", 3
    flags += "--prompt", "ink <toy>", "--size", "32x32", "--steps", 2
    assert generate(folder, *flags, "-o", tmp_path / "exact.png") == 0
    assert distance([Image.open(tmp_path / "exact.png")], expected) <= 1
    flags += "--quantization", '{"text_encoder": "int8", "text_encoder_2": "int8"}'
    flags += "--dtype", "bfloat16", "--offload", "module"
    assert generate(folder, *flags, "-o", tmp_path / "small.png") == 0
    effect = distance(stock_pictures(stock, "ink toy"), expected)
    assert distance([Image.open(tmp_path / "small.png")], expected) < effect / 3


def test_flux_with_vectors_for_t5(tmp_path):
    folder = seeded.save_pipeline(flux_seeded.flux, tmp_path / "flux")
    a, b = vectors(2, 0), vectors(2, 1)
    file = write(tmp_path / "tok.safetensors", {"clip_l": a, "t5": b})
    expected = stock_pictures(taught(folder, a=[a, b]), "a <a> cat", max_sequence_length=16)
    with Omni(folder, textual_inversion=file) as omni:
        assert distance(omni_pictures(omni, "a TOK cat", max_sequence_length=16), expected) <= 1


@pytest.mark.parametrize(
    ("name", "tensors", "message"),
    [
        ("wide.safetensors", {"emb_params": vectors(2, 0, 48)}, "wide.safetensors has vectors of"),
        ("xl.safetensors", {"clip_l": vectors(1, 0), "clip_g": vectors(1, 0)}, "text_encoder_2"),
        ("lora.safetensors", {"a.lora_up.weight": vectors(2, 0)}, "not a textual inversion"),
        ("nan.safetensors", {"emb_params": vectors(2, 0) * torch.nan}, "NaN"),
        ("long.safetensors", {"emb_params": vectors(76, 0)}, "1 to 75 vectors"),
        ("INK.safetensors", {"emb_params": vectors(2, 0)}, "both use the word"),
        ("old.pt", {"<a>": vectors(2, 0)}, "--allow-pickle"),
    ],
)
def test_files_that_are_refused(folder, tmp_path, capsys, name, tensors, message):
    good = write(tmp_path / "first/ink.safetensors", {"emb_params": vectors(1, 0)})
    bad = write(tmp_path / name, tensors)
    with pytest.raises(InputError, match=message):
        Omni(folder, textual_inversion=[good, bad])
    flags = ["--textual-inversion", str(good), "--textual-inversion", str(bad)]
    assert main(["plan", str(folder), *flags]) != 0
    assert message in "".join(capsys.readouterr())


def test_a_quantized_embedding_table_takes_the_vectors(tmp_path):
    encoder, tokenizer = seeded.t5_encoder()
    table = quantize(encoder.shared.weight.data, "int8")
    encoder.set_input_embeddings(QuantizedEmbedding(table, torch.float32))
    file = write(tmp_path / "ink.safetensors", {"emb_params": vectors(1, 0)})
    words = read_words([TextualInversion(str(file))], allow_pickle=False)
    teach(SimpleNamespace(tokenizer=tokenizer), {"text_encoder": encoder}, words)
    ids = tokenizer("ink", return_tensors="pt").input_ids[0]
    expected = torch.cat([vectors(1, 0), table.dequantize(ids[1:])])
    assert encoder.encoder.embed_tokens(ids).equal(expected)


def test_clip_skip_reads_an_earlier_layer(folder):
    """Stock diffusers raises here, so the picture is compared with one made from embeddings."""
    stock = taught(folder)
    ids = stock.tokenizer("a cat", padding="max_length", return_tensors="pt").input_ids
    hidden = stock.text_encoder(ids, output_hidden_states=True).hidden_states[-2]
    embeddings = stock.text_encoder.final_layer_norm(hidden).detach()
    expected = stock_pictures(stock, None, prompt_embeds=embeddings)
    with Omni(folder, offload="module") as omni:
        assert distance(omni_pictures(omni, clip_skip=1), expected) <= 1
        assert distance(omni_pictures(omni), expected) > 1
