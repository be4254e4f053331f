"""Models that are named by id, on a mock hub: revisions, variants, outages and refusals."""

import shutil
import socket

import pytest
import torch
import transformers
from safetensors.torch import load_file

from omni_core import Omni
from omni_core.api import Cores, InputError, OmniError
from omni_core.checkpoints import find
from omni_core.checkpoints.errors import HubError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.checkpoints.pretrained import load_weights
from omni_core.checkpoints.text import open_text_model
from omni_core.checkpoints.whisper import load_whisper
from omni_core.config.deploy.resolved import ConnectorConfig, StageConfig
from omni_core.config.settings import Settings
from omni_core.kernels.platforms import open_platform
from omni_core.runtime import stage_loading
from omni_core.runtime.preflight import check_model
from omni_core.runtime.recognition import kinds_of
from omni_core.stages.speech.voices import DEFAULT_VOICE, HUB_VOICES, VoiceCatalog
from omni_core.weights.offload.weight import weight_of
from support.hub import mock_hub, point_at
from support.tiny import edit_json, edit_tensors, save_text_model

MODEL = "some/model"
WEIGHTS = "*.safetensors"
UNET = "unet/diffusion_pytorch_model"
VOICE = f"en/en_US/ljspeech/medium/{DEFAULT_VOICE}.onnx"


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    text = save_text_model(tmp_path_factory.mktemp("text"))
    whisper = tmp_path_factory.mktemp("whisper")
    sizes = {"d_model": 8, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    model.save_pretrained(whisper)
    edit_json(whisper / "generation_config.json", no_timestamps_token_id=3)
    tokenizer = transformers.WhisperTokenizer(vocab={"<|endoftext|>": 0, "a": 1}, merges=[])
    features = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(whisper)
    return {"text": text, "whisper": whisper, "diffusion": checkpoint("ddpm")}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as running:
        yield running


@pytest.fixture
def published(hub, folders, tmp_path):
    """Publishes a copy of a model, which the test may then change."""

    def publish(kind, branch="main", name="copy"):
        folder = shutil.copytree(folders[kind], tmp_path / name)
        hub.publish(MODEL, folder, branch)
        return folder

    return publish


def result(model=MODEL, **settings):
    """The tokens of a text model, or the pixels of a diffusion model."""
    with Omni(model, **settings) as omni:
        if omni._stage.makes.__name__ == "Text":
            return omni.generate("abc", max_tokens=8, temperature=0, ignore_eos=True)[0].text
        return omni.generate(seed=0, num_inference_steps=1)[0].images[0].tobytes()


def start(kind, **settings):
    """Finds and loads the model as its stage does, and returns some of its weights."""
    settings = Settings(**settings)
    assert kinds_of(MODEL) == (kind.replace("whisper", "transcribe"),)
    if kind == "diffusion":
        return Checkpoint(MODEL, settings).load().unet.conv_in.weight.tolist()
    if kind == "whisper":
        return weight_of(load_whisper(MODEL, settings)[0].proj_out.weight).base[:8].tolist()
    folder, dtype = open_text_model(MODEL, settings).folder, getattr(torch, settings.dtype)
    model = load_weights(transformers.AutoModelForCausalLM, folder, None, settings, dtype)
    return model.lm_head.weight.tolist()


def negated(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


def halved(tensors):
    return {name: tensor.half() for name, tensor in tensors.items()}


def weights_in(folder):
    (file,) = folder.rglob(WEIGHTS)
    return file


@pytest.mark.parametrize(
    ("kind", "model_type", "values"),
    [
        ("diffusion", None, {}),
        ("diffusion", None, {"model_stage": "encoder"}),
        ("text", "llama", {}),
        ("text", "llama", {"engine": "vllm"}),
        ("text", "qwen3_omni_moe", {}),
        ("talker", "qwen3_omni_moe", {}),
        ("vocoder", "qwen3_omni_moe", {}),
        ("transcribe", "whisper", {}),
        ("action", "pi05", {}),
        ("speech", "omnivoice", {}),
        ("speech", None, {}),
    ],
)
def test_every_kind_of_stage_refuses_a_revision_that_does_not_exist(
    hub, tmp_path, kind, model_type, values
):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    model = HUB_VOICES if (kind, model_type) == ("speech", None) else MODEL
    hub.publish(model, folder)
    settings = Settings(revision="0" * 40)
    inputs = {0: ConnectorConfig()} if kind in ("talker", "vocoder") else {}
    config = StageConfig(kind=kind, model=model, values=values, settings=settings, inputs=inputs)
    with pytest.raises(InputError, match="has no revision '0000"):
        stage_loading.open_stage(config, open_platform("cpu"), Cores(), None)
    with pytest.raises(InputError, match="has no revision '0000"):
        check_model(config)
    assert not hub.asked_for("*")


@pytest.mark.parametrize("kind", ["text", "diffusion"])
def test_a_branch_or_commit_runs_its_own_weights_with_or_without_the_hub(hub, published, kind):
    published(kind)
    tuned = published(kind, "tuned", "tuned")
    edit_tensors(weights_in(tuned), negated)
    expected = result(tuned)
    assert result(revision="tuned") == expected
    commit = hub.revisions[MODEL]["tuned"][0]
    assert result(revision=commit) == expected
    hub.outage = "drop"
    assert result(revision="tuned") == expected
    for other in (None, "another"):  # The cached branch does not stand in for them.
        with pytest.raises(HubError, match="cannot be reached"):
            result(revision=other)
    hub.outage = None
    assert result() != expected


def test_the_kind_of_model_is_that_of_its_revision(published):
    published("diffusion")
    assert result(published("text", "chat", "chat")) == result(revision="chat")


def test_a_voice_comes_from_its_revision(hub, tmp_path):
    for branch in ("main", "old"):
        (graph := tmp_path / branch / VOICE).parent.mkdir(parents=True)
        graph.write_text(branch)
        graph.with_suffix(".onnx.json").write_text("{}")
        hub.publish(HUB_VOICES, tmp_path / branch, branch)
    for revision, expected in (("old", "old"), (None, "main"), ("old", "old")):
        graph, _ = VoiceCatalog(HUB_VOICES, Settings(revision=revision)).files(DEFAULT_VOICE)
        assert graph.read_text() == expected
    with pytest.raises(InputError, match="has no voice 'en_US-nobody-low'"):
        VoiceCatalog(HUB_VOICES).files("en_US-nobody-low")


def test_a_tokenizer_that_transformers_corrects_by_id_is_corrected(hub, published):
    folder, model = published("text"), "deepseek-ai/deepseek-coder-tiny"
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GemmaTokenizer")
    hub.publish(model, folder)
    assert type(open_text_model(MODEL, Settings()).tokenizer) is transformers.GemmaTokenizer
    assert type(open_text_model(model, Settings()).tokenizer) is transformers.TokenizersBackend


def test_a_merged_fine_tune_loads_without_the_adapter_that_it_kept(published):
    folder = published("text")
    adapter = '{"peft_type": "LORA", "target_modules": ["q_proj"], "r": 2}'
    (folder / "adapter_config.json").write_text(adapter)
    assert start("text") == load_file(weights_in(folder))["lm_head.weight"].tolist()


def test_a_folder_has_no_revision(folders):
    with pytest.raises(InputError, match="has no revision 'v2'"):
        Omni(folders["text"], revision="v2")


def test_a_failed_generation_config_is_not_an_absent_one(hub, published):
    folder = published("text")
    edit_json(folder / "generation_config.json", eos_token_id=[0, 5])
    hub.failing = {"generation_config.json": 503}
    with pytest.raises(HubError, match=r"failed to send generation_config\.json.*503"):
        Omni(MODEL)
    hub.outage = "drop"
    with pytest.raises(HubError, match="not fully downloaded"):
        Omni(MODEL)
    hub.outage, hub.failing = None, {}
    assert open_text_model(MODEL, Settings()).eos_token_ids == {0, 5}

    (published("text", name="next") / "generation_config.json").unlink()
    assert open_text_model(MODEL, Settings()).eos_token_ids == {0}


@pytest.mark.parametrize("kind", ["text", "whisper", "diffusion"])
def test_a_gated_model_says_so(hub, published, kind):
    published(kind)
    hub.failing = {"*": 401}
    with pytest.raises(InputError, match=r"is gated.*hf auth login"):
        Omni(MODEL)


@pytest.mark.parametrize("kind", ["text", "whisper", "diffusion"])
def test_failed_weights_are_blamed_on_the_hub(hub, published, kind):
    (published(kind) / "pytorch_model.bin").touch()
    hub.failing = {WEIGHTS: 503}
    with pytest.raises(OmniError, match=r"The hub failed.*503") as caught:
        Omni(MODEL)
    assert "pickle" not in str(caught.value)
    assert not isinstance(caught.value, InputError)


@pytest.mark.parametrize("kind", ["text", "whisper", "diffusion"])
def test_a_cached_model_starts_with_no_retry_when_the_hub_is_down(
    hub, published, monkeypatch, kind
):
    published(kind)
    expected = start(kind)
    for hub.outage in ("drop", 503, 401):
        hub.requests.clear()
        assert start(kind) == expected
        # One question each time that the model is opened, and none for any file.
        assert set(hub.requests) == {f"/api/models/{MODEL}"}
        assert len(hub.requests) == 2
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{refusing.getsockname()[1]}")
        assert start(kind) == expected

    point_at(monkeypatch, hub.endpoint)
    monkeypatch.setattr(find, "CACHED_WAIT_SECONDS", 0.1)
    hub.outage, hub.requests = "hang", []
    assert start(kind) == expected
    assert len(hub.requests) <= 1


def test_a_slow_hub_is_waited_for_when_the_cache_has_too_little(hub, published, monkeypatch):
    folder = published("text")
    open_text_model(MODEL, Settings(), weights=False)
    monkeypatch.setattr(find, "CACHED_WAIT_SECONDS", 0)
    assert start("text") == load_file(weights_in(folder))["lm_head.weight"].tolist()


def test_an_update_that_fails_leaves_the_earlier_revision_running(hub, published, caplog):
    published("text")
    expected = start("text")
    edit_tensors(weights_in(published("text", name="next")), negated)
    hub.failing = {WEIGHTS: 503}
    assert start("text") == expected
    assert "is not downloaded, so revision" in caplog.text
    hub.failing = {}
    assert start("text") == (-torch.tensor(expected)).tolist()


def test_a_gated_model_that_another_library_cached_runs_unless_its_defaults_are_missing(
    hub, published
):
    (published("text") / "LICENSE.txt").write_text("Terms")
    expected, snapshot = start("text"), open_text_model(MODEL, Settings()).folder
    (snapshot / "LICENSE.txt").unlink()
    hub.failing = {"*": 401}
    assert start("text") == expected
    (snapshot / "generation_config.json").unlink()
    with pytest.raises(InputError, match="is gated"):
        start("text")


@pytest.mark.parametrize(
    ("kind", "unread"),
    [
        ("text", ["processor_config.json", "chat_template.json"]),  # As Gemma 3 has.
        ("diffusion", ["unet/generation_config.json", "tokenizer_config.json"]),
    ],
)
def test_a_cache_that_cannot_be_added_to_needs_no_file_that_goes_unread(
    hub, published, kind, unread
):
    folder = published(kind)
    expected = start(kind)
    for name in unread:
        (folder / name).write_text("{}")
    hub.failing = {"*": 401}
    assert start(kind) == expected


def test_without_the_hub_only_a_variant_of_precision_stands_in_for_another(hub, published):
    folder = published("text")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for variant in ("tuned", "fp16"):
        model.save_pretrained(folder, variant=variant, max_shard_size="20KB")
    start("text", variant="tuned")
    hub.outage = "drop"
    with pytest.raises(HubError):
        start("text")

    hub.outage = None
    expected = start("text")
    planned = open_text_model(MODEL, Settings(dtype="bfloat16"), weights=False)
    assert planned.weights.variant == "fp16"  # Only its index is downloaded.
    hub.outage = "drop"
    assert start("text", dtype="bfloat16") == torch.tensor(expected).bfloat16().tolist()


@pytest.mark.parametrize("kind", ["text", "whisper", "diffusion"])
def test_a_repository_with_only_a_variant_loads(published, kind):
    edit_tensors(weights_in(published(kind)), halved)
    expected = start(kind)
    file = weights_in(published(kind, name="next"))
    edit_tensors(file, halved, target=file.with_suffix(".fp16.safetensors"))
    file.unlink()
    assert start(kind) == expected


@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        (Settings(), ""),
        (Settings(dtype="float16"), ".fp16"),
        (Settings(dtype="bfloat16"), ""),  # This pipeline then runs in float32.
        (Settings(dtype="float16", variant="ema"), ".ema"),
    ],
)
def test_only_the_variant_that_is_loaded_is_downloaded(hub, published, settings, variant):
    folder = published("diffusion")
    file = weights_in(folder)
    edit_tensors(file, lambda all: halved(negated(all)), file.with_suffix(".fp16.safetensors"))
    edit_tensors(
        file, lambda all: {n: t * 2 for n, t in all.items()}, file.with_suffix(".ema.safetensors")
    )
    file.with_suffix(".bin").touch()
    (folder / "single-file.safetensors").touch()
    loaded = Checkpoint(MODEL, settings).load().unet.conv_in.weight
    assert hub.asked_for(WEIGHTS) | hub.asked_for("*.bin") == {f"{UNET}{variant}.safetensors"}
    stored = load_file(folder / f"{UNET}{variant}.safetensors")["conv_in.weight"]
    assert torch.equal(loaded, stored.to(loaded.dtype))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_a_text_variant_is_all_that_either_engine_sees(hub, published, shard_size):
    folder = published("text")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.load_state_dict(negated(model.state_dict()))
    model.save_pretrained(folder, variant="tuned", max_shard_size=shard_size)
    plain = result()
    opened = open_text_model(MODEL, Settings(variant="tuned"))
    assert result(variant="tuned") == result(opened.plain_folder) != plain
    assert all("tuned" in file.readlink().name for file in opened.plain_folder.glob(WEIGHTS))
    with pytest.raises(InputError, match=r"no variant 'fp16'\. Choose from: tuned"):
        Omni(MODEL, variant="fp16")


GPTQ = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
UNKNOWN = {"quantization_config": {"quant_method": "tomorrows"}}


@pytest.mark.parametrize(
    ("kind", "file", "changes", "message"),
    [
        ("text", "config.json", {"architectures": ["BertModel"]}, "is a BertModel"),
        ("text", "config.json", {"model_type": "t5"}, "no causal language model for t5"),
        ("text", "config.json", GPTQ, "quantized with gptq"),
        ("text", "config.json", UNKNOWN, "quantized with tomorrows"),
        ("text", "tokenizer.json", None, "lacks its tokenizer's vocabulary"),
        ("whisper", "config.json", GPTQ, "quantized with gptq"),
        ("whisper", "generation_config.json", None, "lacks Whisper's generation_config"),
        ("diffusion", "model_index.json", {"_class_name": "NextPipeline"}, "no NextPipeline"),
        ("diffusion", "model_index.json", {"unet": ["diffusers", "NextNet"]}, "no NextNet"),
        ("diffusion", "model_index.json", {"unet": ["theirs", "Net"]}, "--trust-remote-code"),
        ("diffusion", "unet/config.json", UNKNOWN, "quantized with tomorrows"),
    ],
)
def test_what_is_refused_is_refused_before_the_weights_download(
    hub, published, kind, file, changes, message
):
    path = published(kind) / file
    path.unlink() if changes is None else edit_json(path, **changes)
    with pytest.raises(InputError, match=message):
        Omni(MODEL)
    assert not hub.asked_for(WEIGHTS)


@pytest.mark.parametrize("kind", ["text", "whisper", "diffusion"])
def test_a_misspelt_ignored_layer_is_refused_before_the_weights_download(hub, published, kind):
    published(kind)
    with pytest.raises(InputError, match="Unknown layer in `ignored_layers`: 'to_z'"):
        Omni(MODEL, quantization={"method": "int8", "ignored_layers": ["to_z"]})
    assert not hub.asked_for(WEIGHTS)


@pytest.mark.parametrize(
    ("kind", "stage"), [("text", "text"), ("whisper", "transcribe"), ("diffusion", "diffusion")]
)
def test_a_model_is_checked_without_its_weights_and_again_without_the_hub(
    hub, published, kind, stage
):
    published(kind)
    config = StageConfig(kind=stage, model=MODEL, values={})
    check_model(config)
    assert not hub.asked_for(WEIGHTS)
    hub.outage = "drop"
    if kind == "diffusion":
        assert Checkpoint(MODEL, Settings(), weights=False).skeletons.keys() == {"unet"}
    else:
        with pytest.raises(HubError):
            check_model(config)
