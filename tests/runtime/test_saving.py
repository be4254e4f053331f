"""`Result.save` loses nothing: not the result, not an earlier one, and not an input."""

import asyncio
import errno
import io
import os
import stat
import subprocess
import sys
from subprocess import PIPE

import pytest
from PIL import Image

from omni_core import AsyncOmni, Omni
from omni_core.api import InputError
from omni_core.runtime.input_files import input_files
from omni_core.runtime.result import Result


def shade(level, count=1):
    return Result(seed=7, images=[Image.new("L", (8, 8), level)] * count)


def level_of(file):
    with Image.open(file) as image:
        return image.getpixel((0, 0))


@pytest.fixture(params=["hard links", "no hard links"])
def folder(request, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.EPERM, "Operation not permitted")  # As FAT does.

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    return tmp_path


def test_other_content_gets_a_new_name_and_the_same_content_keeps_its_own(folder):
    names = [shade(level).save(folder)[0].name for level in (1, 2, 3, 2)]
    assert names == ["image-0007.png", "image-0007-2.png", "image-0007-3.png", "image-0007-2.png"]
    assert {file.name: level_of(file) for file in folder.iterdir()} == dict(
        zip(names, (1, 2, 3), strict=False)
    )


WRITER = """
import os, sys
from pathlib import Path
from omni_core.runtime.files import write_new_file

number, links = sys.argv[1:]

def refuse(*paths):
    raise PermissionError

def write(path):
    path.write_text(number)
    print("written", flush=True)
    sys.stdin.read()  # It ends for every writer at the same moment.

if links == "no hard links":
    os.link = refuse
print(write_new_file(Path("text.txt"), write))
"""


@pytest.mark.parametrize("links", ["hard links", "no hard links"])
def test_processes_that_finish_together_each_keep_their_file(links, tmp_path, new_interpreters):
    """They need no torch, so a new interpreter costs less than a copy of a warm one."""
    reader, writer = os.pipe()
    with os.fdopen(reader) as stdin, os.fdopen(writer, "w"):
        commands = [[sys.executable, "-P", "-c", WRITER, number, links] for number in "0123"]
        processes = [
            subprocess.Popen(command, cwd=tmp_path, stdin=stdin, stdout=PIPE, text=True)
            for command in commands
        ]
        assert [process.stdout.readline() for process in processes] == ["written\n"] * 4
    paths = [tmp_path / process.communicate()[0].strip() for process in processes]
    assert [path.read_text() for path in paths] == list("0123")
    assert set(tmp_path.iterdir()) == set(paths)


def test_the_longest_name_has_room_for_the_longest_seed(tmp_path):
    result = Result(seed=2**63 - 1, texts=["one", "two"])
    assert len(result.save(tmp_path / f"{'a' * 216}.txt")) == 2


def test_a_chosen_name_is_not_written_through_a_link_and_nor_is_a_sheet_replaced(folder):
    (folder / "image-0007.png").symlink_to("elsewhere.png")
    first, second = shade(1, 2).save(folder), shade(2, 2).save(folder)
    assert (first[-1].name, second[-1].name) == ("contact-sheet.png", "contact-sheet-2.png")
    assert (first[0].name, (folder / "elsewhere.png").exists()) == ("image-0007-2.png", False)


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_named_file_is_replaced_as_cp_would(tmp_path, link):
    named = real = tmp_path / "real.png"
    real.write_bytes(b"old" * 1000)
    real.chmod(0o640)
    if link:
        link(real, named := tmp_path / "link.png")
    assert shade(9).save(named) == [named]
    assert real.read_bytes() == shade(9).save(tmp_path / "fresh.png")[0].read_bytes()
    assert (stat.S_IMODE(real.stat().st_mode), named.samefile(real)) == (0o640, True)
    assert not list(tmp_path.glob(".*"))


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        shade(9).save(pipe)
        assert level_of(io.BytesIO(reader.read())) == 9
    with pytest.raises(InputError, match="only one sample"):
        shade(9, 2).save(pipe)


def test_three_prompts_give_three_files_and_an_input_is_never_replaced(checkpoint, tmp_path):
    photo, mask, options = tmp_path / "photo.png", tmp_path / "mask.png", {"num_inference_steps": 2}
    for file in (photo, mask):
        Image.new("RGB", (32, 32), "white").save(file)
    before = photo.read_bytes()

    async def edit():
        async with AsyncOmni(checkpoint("stable_diffusion")) as omni:
            return await omni.generate("a", input=photo, **options)

    with Omni(checkpoint("stable_diffusion")) as omni, Image.open(photo) as opened:
        for result in omni.generate(["a cat", "a dog", "a cow"], **options):
            result.save(tmp_path / "out")
        (masked,) = omni.generate("a", input=opened, mask_image=str(mask), **options)
    assert len(list((tmp_path / "out").iterdir())) == 3
    for result, file in ((masked, photo), (masked, mask), (asyncio.run(edit())[0], photo)):
        with pytest.raises(InputError, match="would replace the input"):
            result.save(file)
        assert file.read_bytes() == before


def test_inputs_are_found_wherever_a_request_names_them(tmp_path):
    files = [tmp_path / name for name in ("seen.png", "voice.wav", "style.safetensors")]
    for file in files:
        file.touch()
    part = {"type": "image_url", "image_url": {"url": str(files[0])}}
    with files[1].open("rb") as voice:
        options = {"messages": [{"content": [part]}], "ref_audio": voice, "lora": [str(tmp_path)]}
        assert input_files(options, "x" * 5000, "a\0b", "\ud800", b"bytes", 3) == set(files)
