"""Videos as inputs: they reach the pipeline as stock would get them, and size their result."""

import json

import av
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from omni_core import Omni
from omni_core.api import InputError, Video
from omni_core.families.wan import seeded as wan_seeded
from omni_core.media import clips
from support.command import generate
from support.families import read_mp4
from support.ffmpeg import ffmpeg
from support.video_and_sound import EDIT, SHORT, frames_in, levels_apart, mp4, saved
from sweep.case import PROMPT, clip, mask, picture


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


@pytest.fixture(scope="module")
def wan(root):
    with Omni(saved("WanPipeline", root)) as omni:
        yield omni


@pytest.fixture(scope="module")
def vace(root):
    with Omni(saved("WanVACEPipeline", root)) as omni:
        yield omni


def edit(omni, source, **options):
    (result,) = omni.generate(PROMPT, input=source, seed=3, **EDIT | options)
    return result


def stock(kind, folder, **arguments):
    generator = torch.Generator().manual_seed(3)
    pipeline = kind.from_pretrained(folder)
    return pipeline(prompt=PROMPT, generator=generator, output_type="pil", **arguments).frames[0]


def test_a_text_model_edits_a_file_and_keeps_its_length_size_and_rate(wan, root, tmp_path):
    path = mp4(tmp_path / "in.mp4", frames=7, size=(40, 32), fps=12, with_sound=True)
    result = edit(wan, path)

    # The model makes 4n + 1 frames, with sides that are multiples of 16.
    frames = frames_in(path)
    padded = np.pad(np.stack(frames), [(0, 2), (0, 0), (0, 8), (0, 0)], mode="edge")
    video = [Image.fromarray(frame) for frame in padded]
    folder, kind = saved("WanPipeline", root), diffusers.WanVideoToVideoPipeline
    expected = stock(kind, folder, video=video, width=48, height=32, **EDIT)
    expected = [frame.crop((0, 0, 40, 32)) for frame in expected[:7]]
    assert levels_apart(result.video.frames, expected) <= 1
    assert result.video.fps == 12
    assert [notice.code for notice in result.notices] == ["adapted_input"]
    assert "sound" in result.notices[0].message

    for source in (path.read_bytes(), Video(sample=0, frames=frames, fps=12), frames):
        video = edit(wan, source).video
        assert levels_apart(video.frames, result.video.frames) == 0
        assert video.fps == (16 if source is frames else 12)


def test_a_length_a_rate_and_a_size_that_are_asked_for_are_honoured(wan):
    frames = clip(10)
    source = Video(sample=0, frames=frames, fps=20)
    halved = edit(wan, source, fps=10).video
    assert halved.fps == 10
    assert levels_apart(halved.frames, edit(wan, frames[::2]).video.frames) == 0
    first = edit(wan, source, num_frames=3).video
    assert levels_apart(first.frames, edit(wan, frames[:3]).video.frames) == 0
    assert edit(wan, source, num_frames=2, size="16x16").video.frames[0].size == (16, 16)


@pytest.mark.parametrize(
    ("arguments", "name", "fps"),
    [
        ("-r 30000/1001 -c:v mpeg4", "ntsc.avi", 30000 / 1001),
        ("-r 25 -c:v libvpx -live 1", "recorded.webm", 25),
        ("-r 24 -c:v mpeg2video", "broadcast.ts", 24),
        ("-r 10", "animated.gif", 10),
    ],
)
def test_other_formats_give_their_own_frames_and_rate(tmp_path, arguments, name, fps):
    ffmpeg(f"-f lavfi -i testsrc=size=48x32:rate={fps} -frames:v 6 {arguments} {name}", tmp_path)
    opened = clips.open_clip(tmp_path / name)
    assert opened.fps == pytest.approx(fps)
    assert len(list(opened.frames(None))) == 6


def test_a_phone_video_that_is_stored_on_its_side_gives_an_upright_result(wan, tmp_path):
    mp4(tmp_path / "flat.mp4", frames=2)
    ffmpeg("-i flat.mp4 -c copy -metadata:s:v rotate=90 phone.mov", tmp_path)
    assert edit(wan, tmp_path / "phone.mov").video.frames[0].size == (32, 48)


def test_a_file_that_lacks_its_last_frames_says_so(wan, tmp_path):
    path = mp4(tmp_path / "in.mp4", frames=6, fps=24)
    with av.open(str(path)) as file:
        end = [packet.pos for packet in file.demux()][3]
    result = edit(wan, path.read_bytes()[:end])
    assert f"it has {len(result.video.frames)} of its 6 frames" in result.notices[0].message


def test_a_model_that_only_edits_asks_for_its_video(root):
    with (
        Omni(saved("WanVideoToVideoPipeline", root)) as omni,
        pytest.raises(InputError, match="needs an input video"),
    ):
        edit(omni, None)


def test_masks_and_reference_pictures_are_options_that_take_files(vace, root, tmp_path):
    path = mp4(tmp_path / "in.mp4", frames=5)
    mask().save(tmp_path / "mask.png")
    picture(1).save(tmp_path / "person.png")
    files = {"mask": str(tmp_path / "mask.png"), "reference_images": str(tmp_path / "person.png")}
    (result,) = vace.generate(PROMPT, input=path, seed=3, **files, **SHORT)
    expected = stock(
        diffusers.WanVACEPipeline,
        saved("WanVACEPipeline", root),
        video=frames_in(path),
        mask=[mask()] * 5,
        reference_images=[picture(1)],
        **{"width": 48, "height": 32, "num_frames": 5, **SHORT},
    )
    assert levels_apart(result.video.frames, expected) <= 1


def test_a_video_to_go_on_from_is_cut_to_whole_latents_with_a_notice(root):
    options = {"size": "48x32", "seed": 3, **SHORT}
    with Omni(saved("AnyFlowPipeline", root)) as omni:
        (cut,) = omni.generate(PROMPT, input=clip(7), num_frames=9, **options)
        (whole,) = omni.generate(PROMPT, input=clip(5), num_frames=9, **options)
        with pytest.raises(InputError, match="has 7 frames, but is to have only 5"):
            omni.generate(PROMPT, input=clip(7), num_frames=5, **options)
    assert levels_apart(cut.video.frames, whole.video.frames) == 0
    assert "the first 5 of the video's 7" in cut.notices[0].message
    assert not whole.notices


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"input": clip(5), "num_frames": 9}, "`video` has 5 frames, but `num_frames` is 9"),
        ({"input": clip(5), "mask": clip(3)}, "`mask` has 3 frames, but `video` has 5"),
        ({"input": clip(5), "video": clip(5)}, "which is given too"),
        ({"input": clip(5), "width": 40}, "cannot make a width of 40"),
        ({"input": picture()}, "takes no input picture"),
        ({"input": b"not a video"}, "damaged or not a video"),
        ({"input": "no-such-file.mp4"}, "Could not open the file"),
        ({"input": np.zeros((5, 32, 48, 3))}, "not a ndarray"),
        ({"input": Video(sample=0, frames=[], fps=8)}, "no frames"),
        ({"input": [Video(sample=0, frames=clip(2), fps=8)] * 2}, "Give one video"),
    ],
)
def test_what_cannot_be_honoured_is_refused(vace, options, words):
    with pytest.raises(InputError, match=words):
        vace.generate(PROMPT, **SHORT, **options)


def test_a_video_past_the_limit_is_refused_before_it_is_decoded(wan, tmp_path, monkeypatch):
    path = mp4(tmp_path / "in.mp4", frames=7)
    monkeypatch.setattr(clips, "MAX_PIXELS", 48 * 32 * 5)
    assert len(edit(wan, path, num_frames=5).video.frames) == 5
    monkeypatch.setattr(clips, "shown_frames", None)
    with pytest.raises(InputError, match="has 7 frames of 48x32, and at most 5"):
        edit(wan, path)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (wan_seeded.two_transformers, "cannot run its `transformer_2`"),
        (wan_seeded.text_or_image_to_video, "cannot run its `vae`"),
        (wan_seeded.image_to_video, "takes no input video"),
    ],
)
def test_a_checkpoint_that_no_sibling_can_run_is_refused(build, words):
    with Omni(build(1)) as omni, pytest.raises(InputError, match=words):
        edit(omni, Video(sample=0, frames=clip(5), fps=8))


def test_the_memory_plan_sees_the_input_and_offload_changes_no_frame(wan, root):
    with Omni(saved("WanPipeline", root), offload="layer", max_memory="4G") as omni:
        frames = edit(omni, clip(7, size=(40, 32))).video.frames
        assert str(omni._stage.plan.work) == "48x32, 9 frames"
    assert levels_apart(frames, edit(wan, clip(7, size=(40, 32))).video.frames) <= 1


def test_the_command_edits_a_video_with_quantized_weights(root, tmp_path):
    path, output = mp4(tmp_path / "in.mp4"), tmp_path / "out.mp4"
    flags = ["--input", path, "--prompt", PROMPT, "--steps", 2, "--quantization", "int8"]
    assert generate(saved("WanPipeline", root), *flags, "--output", output) == 0
    frames, fps, _, _ = read_mp4(output.read_bytes())
    assert (frames.shape, fps) == ((7, 32, 48, 3), 12)


def test_one_stage_edits_the_video_of_another(wan, root, tmp_path):
    first = {"size": "48x32", "num_frames": 5, "fps": 8, **SHORT}
    stage = {"kind": "diffusion", "model": saved("WanPipeline", root)}
    stages = [
        {**stage, "stage_id": 0, "default_sampling_params": first},
        {**stage, "stage_id": 1, "default_sampling_params": EDIT},
    ]
    (tmp_path / "chain.yaml").write_text(json.dumps({"stages": stages}))
    with Omni(deploy=tmp_path / "chain.yaml") as omni:
        (result,) = omni.generate(PROMPT, seed=3)
    (draft,) = wan.generate(PROMPT, seed=3, **first)
    assert levels_apart(result.video.frames, edit(wan, draft.video).video.frames) == 0
    assert result.video.fps == 8
