"""Siblings take a video on a text model's weights, and no length is refused after the work."""

import pytest

from omni_core import Omni
from omni_core.api import InputError, Progress, Video
from sweep import stock
from sweep.cases import cosmos, ltx, video_transformers, video_unets, wan

pytestmark = pytest.mark.sweep

SEED = 7
CASES = {
    case.name: case
    for module in (cosmos, ltx, video_transformers, video_unets, wan)
    for case in module.CASES
}
SIBLINGS = {
    "AnimateDiffPipeline": "AnimateDiffVideoToVideoPipeline",
    "CogVideoXPipeline": "CogVideoXVideoToVideoPipeline",
    "LTXPipeline": "LTXConditionPipeline",
    "LTX2Pipeline": "LTX2ConditionPipeline",
    "SkyReelsV2DiffusionForcingPipeline": "SkyReelsV2DiffusionForcingVideoToVideoPipeline",
    "TextToVideoSDPipeline": "VideoToVideoSDPipeline",
    "WanPipeline": "WanVideoToVideoPipeline",
}


@pytest.mark.parametrize(("name", "sibling"), SIBLINGS.items())
def test_a_text_model_takes_a_video_as_its_sibling_does(name, sibling):
    case = CASES[sibling]
    expected = stock.sample(case, case.build(), case.stock_arguments(), SEED)
    with Omni(CASES[name].build()) as omni:
        [result] = omni.generate(**case.request(), seed=SEED)
    assert stock.distance(expected, *stock.samples_of(result, 1)) <= case.tolerance


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.refused])
def test_other_lengths_are_made_exactly_or_refused_at_once(name):
    case = CASES[name]
    request = case.request()
    with case.patched(), Omni(case.build()) as omni:
        for more in (1, 4):
            if "num_frames" in request and not _follows(request):
                length = request["num_frames"] + more
                longer = {**request, "num_frames": length}
            else:
                longer = {key: _lengthened(value, more) for key, value in request.items()}
                longer.pop("num_frames", None)
                length = len(longer.get("pose_video", longer["input"]))
            steps = 0
            try:
                for chunk in omni.stream(**longer, seed=SEED):
                    steps = chunk.step if isinstance(chunk, Progress) else steps
                    if isinstance(chunk, Video):
                        assert len(chunk.frames) == length
            except InputError as error:
                assert not steps, f"{length} frames were refused too late: {error}"  # noqa: PT017


def _follows(request):
    """Returns whether the result is as long as the request's input."""
    frames = request.get("input")
    return isinstance(frames, list) and len(frames) == request["num_frames"]


def _lengthened(value, more):
    is_video = isinstance(value, list) and len(value) > 2 and hasattr(value[0], "size")
    return value + value[-1:] * more if is_video else value
