"""An option's one declaration gives its checks, its errors and what may arrive over HTTP."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from omni_core.families.minimax_h3.options import H3Options
from omni_core.options.checks import clean_options
from omni_core.options.http import (
    Counts,
    HttpRule,
    LocalOnly,
    ServerRange,
    Upload,
    http_rules_of,
)
from omni_core.options.model import Options, option
from omni_core.options.signature import options_from_signature
from omni_core.options.text import TextOptions
from omni_core.plugin import InputError
from omni_core.server.videos import VideoBody
from support import python


class SketchOptions(Options):
    subject = "sketches"

    strokes: int = option("How many strokes to draw", Counts("steps"), default=3, ge=1, le=9)
    pressure: float | None = option("How hard to press", ServerRange(0, 1), gt=0)
    pen: Literal["ink", "chalk"] = option("What to draw with", default="ink")
    title: str | None = option("The words below the sketch", max_length=5)
    stops: list[int] | None = option("Where to lift the pen")
    paper: object = option("A picture to draw on", Upload("image"))
    brush: str | Path | None = option("A brush's name, or its file")
    brushes: list[Path] | None = option("The files of more brushes")
    on_stroke: Callable[[int], None] | None = option("What to call after each stroke")
    palette: str | None = option("The file of a palette", LocalOnly())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strokes": 10}, "`strokes` must be a whole number from 1 to 9, not 10. Change it, or"),
        ({"strokes": True}, "`strokes` must be a whole number"),
        ({"strokes": "3"}, "not '3'"),
        ({"pressure": 0}, "`pressure` must be a number over 0, not 0"),
        ({"pressure": float("inf")}, "not inf"),
        ({"pen": "oil"}, "must be `ink` or `chalk`, not 'oil'"),
        ({"title": "longer"}, "`title` has 6 characters. Shorten it to 5."),
        ({"stops": [1, "a"]}, "must be a list (each a whole number), not 'a'"),
        ({"on_stroke": 1}, "`on_stroke` must be"),
        ({"stroke": 1}, "Unknown option for sketches: 'stroke'. Did you mean 'strokes'?"),
    ],
)
def test_an_error_names_the_option_its_limit_and_the_remedy(options, message):
    with pytest.raises(InputError) as refusal:
        SketchOptions.parse(options)
    assert message in str(refusal.value)


def test_defaults_fill_in_and_numpy_and_tuples_pass():
    options = SketchOptions.parse({"strokes": None, "stops": (np.int64(2), 4)})
    assert (options.strokes, options.pen, options.stops) == (3, "ink", [2, 4])
    assert SketchOptions.parse_known({"strokes": np.int32(5), "other": 1}).strokes == 5


def test_a_part_of_a_model_keeps_its_limits():
    part = SketchOptions.only({"strokes"})
    assert http_rules_of(part) == {"strokes": http_rules_of(SketchOptions)["strokes"]}
    with pytest.raises(InputError, match="from 1 to 9"):
        part.parse({"strokes": 0})
    with pytest.raises(InputError, match="Unknown option for sketches: 'pen'"):
        part.parse({"pen": "ink"})


def test_only_plain_values_and_uploads_may_come_over_http():
    rules = pickle.loads(pickle.dumps(http_rules_of(SketchOptions)))
    assert rules["strokes"] == HttpRule(forms={"numbers"}, counts="steps")
    assert rules["pressure"].range == ServerRange(0, 1)
    assert (rules["pen"].forms, rules["stops"].forms) == ({"text"}, {"structure"})
    assert rules["paper"] == HttpRule(upload="image")
    for name in ("brush", "brushes", "on_stroke", "palette"):
        assert rules[name] == HttpRule(), name


def test_marking_an_option_in_a_subclass_leaves_its_base_alone():
    class Stricter(TextOptions):
        messages: list[dict] | None = TextOptions.marked("messages", LocalOnly())

    assert http_rules_of(Stricter)["messages"] == HttpRule()
    assert http_rules_of(TextOptions)["messages"].forms == {"structure"}


def test_an_upload_can_be_made_local_only():
    class Stricter(SketchOptions):
        paper: object = SketchOptions.marked("paper", LocalOnly())

    assert http_rules_of(Stricter)["paper"] == HttpRule()


def call(
    self,
    prompt: str,
    eta: float = 0.0,
    lyrics: str | list[str] = "",
    hint: np.ndarray | None = None,
    audio_file: str | None = None,
    style_image: np.ndarray | None = None,
    prompts_per_image: int = 1,
    prior_steps: int = 5,
    enable_safety_check: bool = True,
    output_latent: bool = False,
    return_index: int = -1,
    settings: dict[str, str] | None = None,
    _auto_resize: bool = True,
    copy=None,
    **more,
):
    """Has the kinds of argument that diffusers' pipelines have."""


def test_a_pipelines_arguments_are_declared_by_their_annotations():
    rules = http_rules_of(options_from_signature(call, frozenset({"prompt"})))
    assert not rules.keys() & {"self", "prompt", "more"}
    assert rules["num_inference_steps"].counts == rules["prior_steps"].counts == "steps"
    assert rules["eta"] == HttpRule(forms={"numbers"}, range=ServerRange(-10_000, 10_000))
    assert rules["return_index"] == rules["eta"]
    assert rules["lyrics"].forms == {"text"}
    assert rules["style_image"].upload == "image"
    assert rules["prompts_per_image"].forms == rules["_auto_resize"].forms == {"numbers"}
    for name in ("hint", "audio_file", "enable_safety_check", "output_latent", "settings"):
        assert (rules[name].forms, rules[name].upload) == (set(), None), name


def test_python_may_give_a_pipeline_anything_but_stray_text():
    model = options_from_signature(call)
    model.parse({"hint": np.zeros(2), "audio_file": "a.wav", "style_image": "a.png", "copy": "a"})
    with pytest.raises(InputError, match="`eta` takes float, not the text 'high'"):
        model.parse({"eta": "high"})


def test_other_spellings_become_one():
    cleaned = clean_options({"size": "8x16", "max_completion_tokens": 2, "fps": 8, "seed": None})
    assert cleaned == {"width": 8, "height": 16, "max_tokens": 2, "fps": 8}
    assert type(cleaned["fps"]) is int
    with pytest.raises(InputError, match="`size` and `width` disagree"):
        clean_options({"size": "8x16", "width": 9})


def test_a_family_may_take_a_larger_shift_than_stock_pipelines_do():
    options = clean_options(VideoBody.model_validate({"flow_shift": 150}).options())
    assert H3Options.parse(options).flow_shift == 150


def test_the_top_level_help_imports_no_pydantic():
    output = python("""
import contextlib, sys
from omni_core.cli import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print("pydantic" in sys.modules)
""")
    assert output.endswith("False\n")
