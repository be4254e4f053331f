"""`omni generate` keeps every sample, and honours every prompt and flag that it is given."""

import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import av
import pytest
from PIL import Image

from omni_core.cli import main
from omni_core.cli.parser import build_parser
from omni_core.runtime import omni as runtime
from support import OMNI, clips
from support.command import generate, piped
from support.speech import VOICES


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def nothing_loads(monkeypatch):
    monkeypatch.setattr(runtime, "Pipeline", lambda *_: pytest.fail("The model was loaded."))


@pytest.fixture
def clip_maker(deploy_file, tmp_path):
    (tmp_path / "site/scripted-1.0.dist-info/entry_points.txt").write_text(clips.ENTRY_POINTS)
    return deploy_file({"kind": "clips"})


def test_a_contact_sheet_leaves_the_photo_of_its_name_alone(checkpoint, capsys):
    Image.new("RGB", (32, 32), "red").save(photo := Path("photo.png"))
    photo.chmod(0o600)
    before = photo.read_bytes()
    flags = "--prompt", "a", "--steps", 2, "--seed", 0, "--input", photo, "-o", photo, "-n", 2
    assert generate(checkpoint("stable_diffusion"), *flags) == 0
    names = ["photo-0000.png", "photo-0001.png", "photo-contact-sheet.png"]
    assert capsys.readouterr().out.split() == names
    assert (photo.read_bytes(), stat.S_IMODE(photo.stat().st_mode)) == (before, 0o600)


@pytest.mark.parametrize("output", ["kept.png", "sub/../kept.png", "soft.png", "hard.png"])
@pytest.mark.parametrize(
    "flag",
    [
        "--input=kept.png",
        "--input=soft.png",
        "--option=mask_image=kept.png",
        "--option=ref_audio=~/kept.png",
        '--option=references=["other.png", "kept.png"]',
        '--option=lora={"path": "sub"}',
        "--lora=kept.png",
    ],
)
def test_an_output_that_is_an_input_is_refused_first(flag, output, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("kept.png").write_bytes(b"kept")
    Path("sub").mkdir()
    Path("sub/style.safetensors").symlink_to("../kept.png")
    Path("soft.png").symlink_to("kept.png")
    Path("hard.png").hardlink_to("kept.png")
    assert generate("./absent", flag, "-o", output) == 2
    assert "would replace the input" in capsys.readouterr().err


def test_a_deploy_files_default_voice_is_an_input_too(deploy_file, nothing_loads, capsys):
    Path("voice.wav").touch()
    stage = {"default_sampling_params": {"ref_audio": "voice.wav"}}
    assert generate(deploy_file(stage), "--prompt", "a", "-o", "voice.wav") == 2
    assert "would replace the input" in capsys.readouterr().err


def test_a_cat_and_a_dog_are_both_kept_in_two_runs_or_in_one(checkpoint, capsys):
    command = checkpoint("stable_diffusion"), "--steps", 2, "--seed", 0
    for prompt in ("a cat", "a dog"):
        assert generate(*command, "--prompt", prompt) == 0
    assert generate(*command, "--prompt", "a cat", "--prompt", "a dog", "-o", "pet.png") == 0
    cat, dog, *together, sheet = capsys.readouterr().out.split()
    assert (cat, dog) == ("out/image-0000.png", "out/image-0000-2.png")
    assert sorted(together) == ["pet-prompt1-0000.png", "pet-prompt2-0000.png"]
    assert sheet == "pet-contact-sheet.png"
    for files in ((cat, dog), together):
        assert Path(files[0]).read_bytes() != Path(files[1]).read_bytes()


def test_two_runs_at_once_keep_all_of_their_pictures_in_one_folder(checkpoint):
    command = [*OMNI, "generate", str(checkpoint("ddpm")), "-n", "8", "--seed", "0", "--steps"]
    runs = [
        subprocess.Popen([*command, steps], stdout=subprocess.PIPE, text=True) for steps in "12"
    ]
    printed = [Path(line) for run in runs for line in run.communicate()[0].split()]
    assert [run.returncode for run in runs] == [0, 0]
    assert sorted(printed) == sorted(Path("out").iterdir())
    assert len({path.read_bytes() for path in printed}) == 2 * (8 + 1)  # With a sheet for each.


@pytest.mark.parametrize(("number", "status"), [(signal.SIGHUP, 129), (signal.SIGKILL, -9)])
def test_a_run_that_is_killed_has_written_what_it_finished(checkpoint, number, status):
    command = [*OMNI, "generate", str(checkpoint("ddpm")), "-n", "1024", "--steps", "2"]
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # CI may run under nohup.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        signal.signal(signal.SIGHUP, before)
        first = process.stdout.readline().strip()
        process.send_signal(number)
        process.stdout.read()
    files = list(Path("out").glob("image-*"))
    assert (process.returncode, Path(first) in files, len(files) < 1024) == (status, True, True)
    for file in files:
        Image.open(file).verify()


def test_each_clip_is_saved_with_its_sound_before_the_next_is_made(clip_maker, capsys):
    assert generate(clip_maker, "--prompt", "a", "-n", 3, "--seed", 0) == 1
    printed = capsys.readouterr()
    assert "it broke" in printed.err
    assert printed.err.count(clips.NOTICE.message) == 1
    assert sorted(printed.out.split()) == ["out/video-0000.mp4", "out/video-0001.mp4"]
    for path in printed.out.split():
        with av.open(path) as container:
            assert [stream.type for stream in container.streams] == ["video", "audio"]


def test_ctrl_c_while_a_sample_is_written_keeps_that_sample(checkpoint, monkeypatch):
    save = Image.Image.save

    def interrupted(*arguments, **options):
        monkeypatch.setattr(Image.Image, "save", save)
        raise KeyboardInterrupt

    folder = checkpoint("ddpm")
    monkeypatch.setattr(Image.Image, "save", interrupted)
    assert generate(folder, "--steps", 1, "-o", "one.png") == 130
    assert [path.name for path in Path().iterdir()] == ["one.png"]


@pytest.mark.parametrize("output", ["clip.mp4", "clips/"])
def test_a_video_is_refused_first_if_the_disk_is_full(clip_maker, output, capsys):
    """Past this limit the kernel refuses a write, as it does on a full disk or over a quota."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        status = generate(clip_maker, "--prompt", "a", "--seed", 0, "-o", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, Path("ran").exists()) == (2, False)
    assert "Check the disk" in capsys.readouterr().err


def test_standard_output_carries_only_the_file(checkpoint):
    flags = ["generate", str(checkpoint("ddpm")), "--steps", "1", "--seed", "0", "-o"]
    with subprocess.Popen([*OMNI, *flags, "/dev/stdout"], stdout=subprocess.PIPE) as process:
        sent = process.stdout.read()
    assert (process.returncode, main([*flags, "one.png"])) == (0, 0)
    assert sent == Path("one.png").read_bytes()


def test_texts_are_printed_in_the_order_of_their_prompts(checkpoint, capsys):
    command = checkpoint("llama"), "--max-tokens", 4, "--seed", 0, "-n", 2
    assert generate(*command, "--prompt", "one", "--prompt", "two", "-o", "both/") == 0
    capsys.readouterr()
    assert generate(*command, "--prompt", "one", "--prompt", "two") == 0
    texts = [file.read_bytes().decode() for file in sorted(Path("both").iterdir())]
    assert (len(texts), capsys.readouterr().out) == (4, "\n".join(texts))


def test_the_prompt_may_come_from_standard_input():
    with piped("\ufeffThe caf\xe9\r\nis open.\r\n".encode()):
        assert generate(VOICES, "--prompt", "-", "--seed", 0, "-o", "piped.wav") == 0
    assert (
        generate(VOICES, "--prompt", "The caf\xe9\nis open.", "--seed", 0, "-o", "typed.wav") == 0
    )
    assert Path("piped.wav").read_bytes() == Path("typed.wav").read_bytes()


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b" \n", [], "is empty"),
        (b"caf\xe9 noir", [], "not UTF-8"),
        ("Hello".encode("utf-16-le"), [], "not UTF-8"),
        (b"a" * 100_001, [], "over 100000 characters"),
        (b"Hello", ["--prompt", "-"], "only one prompt"),
        (b"Hello", ["-o", "stdin.txt"], "would replace the input"),
    ],
    ids=["blank", "Latin-1", "UTF-16", "long", "twice", "also the output"],
)
def test_standard_input_that_is_no_prompt_is_refused(data, flags, message, capsys):
    with piped(data):
        assert generate("./absent", "--prompt", "-", *flags) == 2
    assert message in capsys.readouterr().err


def test_nothing_to_say_is_an_error_and_no_file(capsys):
    assert generate(VOICES, "--prompt", "...", "-o", "said.wav") == 2
    assert ("nothing to say" in capsys.readouterr().err, Path("said.wav").exists()) == (True, False)


@pytest.mark.parametrize(
    "flags",
    [
        "-o a.png --output b.png",
        "--voice a --voice b",
        "--seed 1 --seed 2",
        "--deploy a --deploy b",
    ],
)
def test_a_flag_that_seems_to_take_several_values_refuses_a_second(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        generate("./absent", *flags.split())
    assert "was given two" in capsys.readouterr().err


def test_a_later_flag_overrides_a_default_that_a_script_gave():
    parse = build_parser().parse_args
    assert parse(["generate", "model", "--steps", "50", "--steps", "2"]).steps == 2
    assert parse(["serve", "model", "--port", "8000", "--port", "9000"]).port == "9000"


@pytest.mark.parametrize("name", ["stable_diffusion", "llama", VOICES, "voice-chat"])
def test_a_missing_prompt_is_refused_before_the_load(name, checkpoint, nothing_loads, capsys):
    model = name
    if name in ("stable_diffusion", "llama"):
        weights = shutil.ignore_patterns("*.safetensors")
        model = shutil.copytree(checkpoint(name), "./model", ignore=weights)
    assert generate(model) == 2
    assert "needs a prompt" in capsys.readouterr().err
