"""What we tell vLLM, and what the real vLLM makes of it. Nothing here starts an engine."""

import sys
from dataclasses import fields
from importlib import metadata
from pathlib import Path

import pytest
from transformers import LlamaConfig

from omni_core.api import InputError, OmniError
from omni_core.config.deploy.resolve import resolve_deployment
from omni_core.config.deploy.resolved import StageConfig
from omni_core.config.keys import VLLM_ARGUMENTS
from omni_core.kernels.platforms import open_platform
from omni_core.stages.text.engine import Sampling
from omni_core.stages.text.vllm_arguments import (
    check_sampling,
    effective_settings,
    engine_arguments,
    sampling_arguments,
)
from omni_core.stages.text.vllm_engine import VllmEngine
from omni_core.stages.text.vllm_host import engine_config

BACKENDS = metadata.entry_points(group="omni.backends")
GIVEN = {
    "dtype": "float16",
    "trust_remote_code": True,
    "max_model_len": 96,
    "max_num_seqs": 3,
    "max_num_batched_tokens": 160,
    "enable_chunked_prefill": False,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.25,
    "kv_cache_memory_bytes": 2**24,
    "tensor_parallel_size": 2,
    "distributed_executor_backend": "mp",
    "attention_backend": "TRITON_ATTN",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    LlamaConfig(architectures=["LlamaForCausalLM"], num_hidden_layers=1).save_pretrained(folder)
    return folder


@pytest.fixture
def resolve(folder, tmp_path):
    def resolve(platform, **keys):
        stage = {"stage_id": 0, "kind": "text", "engine": "vllm", "model": str(folder), **keys}
        (file := tmp_path / "deploy.yaml").write_text(repr({"stages": [stage]}))
        backend = BACKENDS[platform].load()
        deployment = resolve_deployment(
            None, file, {}, backend, kinds_of=lambda model, revision: model, device_count=None
        )
        return deployment.stages[0].values

    return resolve


def test_none_is_left_to_vllm_and_its_own_arguments_pass_unchanged():
    engine_args = {"hf_overrides": {"a": [1]}, "async_scheduling": None}
    values = {
        "dtype": None,
        "enforce_eager": False,
        "system_prompt": "Hi",
        "engine_args": engine_args,
    }
    ours = {"model": "m", "generation_config": "vllm", "enforce_eager": False}
    assert engine_arguments(values, Path("m")) == ours | engine_args


@pytest.mark.parametrize(
    "values",
    [
        {"dtype": "float32", "engine_args": {"dtype": "float16"}},
        {"engine_args": {"revision": "v2"}},
        {"replayable": False, "engine_args": {"disable_log_stats": True}},
    ],
)
def test_an_argument_that_would_undo_a_key_is_refused(values):
    with pytest.raises(InputError, match=next(iter(values["engine_args"]))):
        engine_arguments(values, Path("m"))


def test_without_vllm_the_error_names_the_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(OmniError, match=r"omni-core\[vllm\]"):
        VllmEngine(StageConfig(), folder, open_platform("cpu"))


@pytest.mark.vllm
class TestWithVllm:
    def test_the_lane_has_the_release_that_its_plugin_fits(self):
        assert metadata.requires("torch-platform") == [f"vllm=={metadata.version('vllm')}"]

    def test_deploy_files_know_its_arguments(self):
        from vllm import AsyncEngineArgs

        assert {field.name for field in fields(AsyncEngineArgs)} == VLLM_ARGUMENTS

    @pytest.mark.parametrize("platform", sorted(BACKENDS.names))
    @pytest.mark.parametrize(
        "keys",
        [{}, GIVEN | {"enable_prefix_caching": False}, {"enable_prefix_caching": True}],
        ids=["defaults", "given", "caching"],
    )
    def test_its_configuration_is_the_resolved_one(self, resolve, folder, platform, keys):
        values = resolve(platform, **keys)
        effective = effective_settings(engine_config(engine_arguments(values, folder)))
        resolved = {key: values[key] for key in effective if values.get(key) is not None}
        assert effective.items() >= resolved.items()
        assert resolved.keys() >= {"dtype", "enable_prefix_caching"}
        assert effective.keys() >= keys.keys()

    def test_its_own_arguments_reach_it_from_a_deploy_file(self, resolve, folder):
        values = resolve("cpu", hf_overrides={"vocab_size": 77}, engine_args={"block_size": 32})
        config = engine_config(engine_arguments(values, folder))
        assert (config.model_config.get_vocab_size(), config.cache_config.block_size) == (77, 32)

    @pytest.mark.parametrize(
        ("values", "message"),
        [
            (
                {"engine_args": {"block_sise": 1}},
                "argument 'block_sise'. Did you mean 'block_size'",
            ),
            ({"max_model_len": 10**6}, "max_model_len"),
            ({"attention_backend": "cuda.fa3"}, "cuda.fa3"),
            ({"quantization": "int3"}, "int3"),
        ],
    )
    def test_what_it_lacks_is_refused_by_name(self, folder, values, message):
        with pytest.raises(InputError, match=f"(?i){message}"):
            engine_config(engine_arguments(values, folder))

    def test_it_keeps_every_sampling_value(self):
        from vllm import SamplingParams

        penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.4}
        given = {"seed": 5, "max_tokens": 9, "min_tokens": 2, "temperature": 0.7, **penalties}
        given |= {"top_k": 4, "top_p": 0.8, "min_p": 0.1, "stop_token_ids": [7]}
        given |= {"logit_bias": {8: -1.5}, "logprobs": 3}
        bans = {"suppressed": (3,), "generation_config": {"bad_words_ids": [[4, 5], [7]]}}
        assert {*given, *bans, "grammar", "lora"} == {field.name for field in fields(Sampling)}
        theirs = SamplingParams(**sampling_arguments(Sampling(**given, **bans)))
        assert {name: getattr(theirs, name) for name in given} == given
        assert theirs.bad_words_token_ids == [[4, 5], [3]]

    @pytest.mark.parametrize(
        ("engine_args", "options", "message"),
        [
            ({"logprobs_mode": "processed_logits"}, {"logprobs": 0}, "logprobs_mode"),
            ({"structured_outputs_config": {"backend": "xgrammar"}}, {"grammar": "a"}, "xgrammar"),
        ],
    )
    def test_a_setting_that_changes_an_answer_refuses_it(
        self, folder, engine_args, options, message
    ):
        sampling = Sampling(seed=0, max_tokens=1, **options)
        check_sampling(sampling, engine_config(engine_arguments({}, folder)))
        config = engine_config(engine_arguments({"engine_args": engine_args}, folder))
        with pytest.raises(InputError, match=message):
            check_sampling(sampling, config)

    def test_a_long_prompt_leaves_room_in_each_step(self, folder):
        def threshold(**engine_args):
            values = {"max_num_batched_tokens": 256, "max_num_seqs": 4, "engine_args": engine_args}
            values["enable_chunked_prefill"] = True
            config = engine_config(engine_arguments(values, folder))
            return config.scheduler_config.long_prefill_token_threshold

        assert (threshold(), threshold(long_prefill_token_threshold=0)) == (224, 0)
