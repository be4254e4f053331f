"""The provenance in each format, as other programs read it."""

import io
import json
import re
import struct
import subprocess
import wave
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from omni_core.api import Audio, InputError, Picture, Provenance, Video
from omni_core.media.audio import read_stereo
from omni_core.media.audio_writer import AudioEncoder
from omni_core.media.images import encode_image, read_image
from omni_core.media.metadata import parameters_text
from omni_core.mesh.serialization import decode, encode
from omni_core.runtime.result import result_of

PROMPT = "a 猫 🐈, on\ntwo lines"
MADE = Provenance(
    model="org/model",
    seed=42,
    steps=20,
    sampler="DPM++ 2M",
    schedule="Karras",
    options={"guidance_scale": 7.0},
    loras=(("ink", 0.8), ("oil", 1.0)),
    prompts={"prompt": PROMPT, "negative_prompt": "dogs"},
)
SETTINGS = (
    "Steps: 20, Sampler: DPM++ 2M, Schedule type: Karras, Seed: 42, Size: 16x8, Model: org/model, "
    'CFG scale: 7, Loras: "ink: 0.8, oil: 1"'
)
IMAGE = Image.new("RGB", (16, 8), "teal")
SOUND = Audio(sample=0, waveform=np.full((1, 4801), 0.25, "f4"), sample_rate=24000, provenance=MADE)
CHUNKS = {
    **dict.fromkeys(("png", "jpg", "webp"), Picture(sample=0, image=IMAGE, provenance=MADE)),
    "mp4": Video(sample=0, frames=[IMAGE] * 2, fps=8, provenance=MADE),
    **dict.fromkeys(("wav", "mp3", "flac", "opus"), SOUND),
}


def text_in(path):
    if path.suffix in (".png", ".jpg", ".webp"):
        with Image.open(path) as image:
            comment = image.getexif().get_ifd(0x8769).get(0x9286)
            if comment is None:
                return image.info.get("parameters")
            # AUTOMATIC1111's reader needs the type UNDEFINED, and big-endian text.
            assert struct.pack(">HH", 0x9286, 7) in image.info["exif"]
            return comment.removeprefix(b"UNICODE\0").decode("utf-16-be")
    entries = "format_tags=comment:stream_tags=comment"
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_entries", entries, path]
    found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    tags = found["format"].get("tags") or found["streams"][0].get("tags") or {}
    return tags.get("comment")


@pytest.mark.parametrize("format", CHUNKS)
def test_a_file_has_its_settings_and_only_on_request_its_prompts(format, tmp_path):
    result = result_of([decode(encode(CHUNKS[format])[0])], 42)  # As from another machine.
    assert result.provenance == [MADE]
    settings = SETTINGS if CHUNKS[format] is not SOUND else SETTINGS.replace("Size: 16x8, ", "")
    [usual] = result.save(tmp_path, format)
    assert text_in(usual) == settings
    assert result.save(tmp_path, format) == [usual]  # Other bytes would get another name.
    [full] = result.save(tmp_path, format, provenance="prompts")
    assert text_in(full) == f"{PROMPT}\nNegative prompt: dogs\n{settings}"
    [bare] = result.save(tmp_path, format, provenance="none")
    assert text_in(bare) is None


def test_a_misspelled_level_is_refused(tmp_path):
    with pytest.raises(InputError, match="prompts"):
        result_of([CHUNKS["png"]], 42).save(tmp_path, provenance="prompt")
    assert not list(tmp_path.iterdir())


def test_a_comment_is_no_part_of_a_wav_files_sound(tmp_path):
    [path] = result_of([SOUND], 42).save(tmp_path, provenance="prompts")
    with wave.open(str(path)) as file:
        assert file.getnframes() == 4801
    assert int.from_bytes(path.read_bytes()[4:8], "little") == path.stat().st_size - 8
    encoder = AudioEncoder("wav")
    streamed = encoder.feed(SOUND) + encoder.finish()
    assert b"Seed: 42" in streamed
    for source in (path, streamed):
        np.testing.assert_allclose(read_stereo(source, 24000, 9), SOUND.waveform, atol=1e-4)


def test_a_prompt_cannot_pass_for_settings():
    prompt = "Steps: 1, Seed: 2, Model: x\nNegative prompt: none\0\ud800\nSteps: 3"
    prompts = {"prompt": prompt, "prompt_2": 'a, "b"\nSeed: 5'}
    text = parameters_text(replace(MADE, prompts=prompts), "prompts", (16, 8))
    *words, negative, settings = text.split("\n")
    # Some readers take the first line with such a start, and some the last.
    assert re.findall("^Steps: |Negative prompt:", text, re.MULTILINE) == [
        "Negative prompt:",
        "Steps: ",
    ]
    assert "\n".join(words).replace("\xa0", " ") == prompt.replace("\0\ud800", "\ufffd" * 2)
    assert negative == "Negative prompt: "
    assert json.loads(settings.removeprefix(f"{SETTINGS}, prompt_2: ")) == prompts["prompt_2"]


def test_a_prompt_too_long_for_exif_costs_neither_the_picture_nor_its_settings(tmp_path):
    long = replace(MADE, prompts={"prompt": "🐈" * 100_000, "negative_prompt": "dogs"})
    result = result_of([Picture(sample=0, image=IMAGE, provenance=long)], 42)
    [jpeg] = result.save(tmp_path, "jpg", "prompts")
    assert text_in(jpeg).endswith(f"🐈 [cut short]\nNegative prompt: dogs\n{SETTINGS}")
    assert text_in(result.save(tmp_path, "png", "prompts")[0]).count("🐈") == 100_000


def test_each_picture_keeps_its_own_record_when_the_caller_rearranges_them(tmp_path):
    chunks = [
        Picture(sample=seed, image=IMAGE.copy(), provenance=replace(MADE, seed=seed))
        for seed in range(2)
    ]
    result = result_of(chunks, 0)
    result.images[:] = result.images[1], IMAGE
    first, other, sheet = map(text_in, result.save(tmp_path))
    assert "Seed: 1," in first
    assert (other, sheet) == (None, None)


@pytest.mark.parametrize("format", ["png", "jpg", "webp"])
def test_the_layers_of_one_sample_share_its_seed(format, tmp_path):
    layers = Image.new("RGBA", (16, 8)), Image.new("L", (16, 8), 99)
    result = result_of([Picture(sample=0, image=layer, provenance=MADE) for layer in layers], 42)
    *paths, sheet = result.save(tmp_path, format)
    assert [path.stem for path in paths] == ["image-0042", "image-0042-2"]
    assert [text_in(path) for path in paths] == [SETTINGS] * 2
    assert min(Image.open(sheet).getpixel((64, 32))) > 250  # What is transparent shows as white.


@pytest.mark.parametrize("source", ["png", "jpeg", "webp"])
def test_an_inputs_own_metadata_is_never_written(source):
    (exif := Image.Exif())[0x013B] = "private"
    (texts := PngInfo()).add_text("parameters", "private")
    texts.add_text("comment", "private")
    file = io.BytesIO()
    IMAGE.save(file, source, exif=exif, pnginfo=texts, comment="private", xmp=b"private")
    for image in (read_image(file.getvalue()), Image.open(file)):
        for format in ("png", "jpeg", "webp"):
            assert b"private" not in encode_image(image, format, provenance=MADE)
