"""A backend's defaults, for any key of a stage."""

from dataclasses import replace

import pytest

from omni_core.config.defaults import problems_with_defaults
from omni_core.config.deploy.documents import recipes
from omni_core.config.deploy.runnable import obstacles
from omni_core.config.keys import warn_once
from omni_core.config.settings import resolve
from omni_core.config.sources import SourceKind
from omni_core.plugin import Default, InputError
from support.deploy import backends, one, resolved


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def vendor(values):
    defaults = {name: Default(value, f"why {name}") for name, value in values.items()}
    return replace(backends()["cuda"], defaults=defaults)


def test_a_default_reaches_the_kinds_that_have_its_key():
    backend = vendor({"max_model_len": 64, "step_timeout": 5, "offload": "layer", "voice": "alto"})
    text, diffusion = resolved(None, "text+diffusion", backend, command_line=True).stages
    assert (text.values["max_model_len"], text.settings.offload.mode) == (64, "none")
    assert (diffusion.supervision.step_timeout, diffusion.settings.offload.mode) == (5, "layer")
    assert "max_model_len" not in diffusion.values
    assert text.not_applying == diffusion.not_applying == ()
    assert not diffusion.settings.was_given("offload")
    assert not text.is_core_default("step_timeout")
    assert text.defaults_in_force() == [
        "step_timeout: 5 (the platform's default: why step_timeout)",
        "max_model_len: 64 (the platform's default: why max_model_len)",
    ]


def test_a_default_for_one_kind_beats_that_for_any():
    backend = vendor({"max_num_seqs.text": 8, "max_num_seqs": 2})
    stages = resolved(None, "text+speech", backend).stages
    assert [stage.values["max_num_seqs"] for stage in stages] == [8, 2]


def test_the_user_beats_a_default_and_can_go_back_to_it():
    backend = vendor({"dtype": "float16", "max_num_seqs": 2, "graph_capture": True})
    keys = "dtype: float32\nmax_num_seqs: 3\nenforce_eager: true"

    def values(**overrides):
        stage = one(keys, on=backend, stage_overrides={0: overrides})
        return [stage.values[key] for key in backend.defaults]

    assert values() == ["float32", 3, False]
    assert values(dtype="auto", max_num_seqs=None, enforce_eager=False) == ["float16", 2, True]


def test_mappings_merge_with_a_default():
    backend = vendor({"env": {"A": 1, "B": 1}, "default_sampling_params": {"top_k": 1}})
    stage = one("env: {B: 2}\ndefault_sampling_params: {seed: 1}", on=backend)
    assert stage.env == {"A": "1", "B": "2"}
    assert stage.values["default_sampling_params"] == {"top_k": 1, "seed": 1}


def test_a_default_that_an_engine_has_no_use_for_is_not_held_against_the_user():
    backend = vendor({"attention": "mine", "block_size": 32, "enable_prefix_caching": True})
    deployment = resolved(None, "text+talker+diffusion", backend)
    assert not list(obstacles(deployment))
    assert [stage.not_applying for stage in deployment.stages] == [(), (), ()]
    assert deployment.stages[1].values["enable_prefix_caching"] is False
    assert deployment.stages[2].settings.attention == "mine"
    assert one("engine: vllm", on=backend).values["engine_args"] == {"block_size": 32}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_num_seq": 1}, "Did you mean 'max_num_seqs'"),
        ({"kernel_ordr": ()}, "Did you mean 'kernel_order'"),
        ({"dtype.txt": "float16"}, "Did you mean 'text'"),
        ({"offload.text": "layer"}, "A text stage has no key `offload`"),
        ({"model": "a/b"}, "not for a backend to choose"),
        ({"max_num_seqs": 0}, "`max_num_seqs` must be greater"),
        ({"dtype.text": "float8"}, "`dtype` must be"),
        ({"max_memory": "lots"}, "such as 8GiB"),
        ({"offload": {"mode": "layer", "component": []}}, "Did you mean 'components'"),
        ({"cache_config": {"threshold": 1}}, "no backend"),
        ({"task_type": "none"}, "`task_type` must be"),
    ],
)
def test_what_is_wrong_with_a_default_is_listed(values, message):
    (problem,) = problems_with_defaults(vendor({"step_timeout": 5, **values}).defaults)
    assert repr(next(iter(values))) in problem
    assert message in problem


@pytest.mark.parametrize("platform", backends())
def test_nothing_is_wrong_with_our_backends_defaults(platform):
    assert problems_with_defaults(backends()[platform].defaults) == []


def test_at_run_time_an_unknown_key_warns_once_and_a_bad_value_is_an_error(caplog):
    warn_once.cache_clear()
    backend = vendor({"max_num_seq": 1})
    assert one(on=backend).values["max_num_seqs"] is None
    resolve({}, backend.defaults)
    (record,) = caplog.records
    assert "'max_num_seq' is ignored" in record.message
    with pytest.raises(InputError, match=r"backend's defaults is wrong. `max_num_seqs` must be"):
        one(on=vendor({"max_num_seqs": 0}))


@pytest.mark.parametrize("platform", backends())
def test_no_recipe_overrules_a_platforms_default(platform):
    policy = {name.partition(".")[0] for name in backends()[platform].defaults}
    for recipe in recipes():
        for stage in resolved(None, recipe, platform).stages:
            from_recipe = {key for key in policy if stage.source_of(key).kind is SourceKind.RECIPE}
            assert not from_recipe, recipe
