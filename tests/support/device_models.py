"""Tests of seeded models through `Omni` on an accelerator, judged by the CPU.

A device's lane and the simulated device each subclass them. They may import only what the lane's
bundle has, so no audio or video file is read or written.
"""

import gc
import json
from dataclasses import dataclass

import diffusers
import numpy as np
import pytest
import torch
import transformers

from omni_core import Omni
from omni_core.api import Captured, Text
from omni_core.cli import main
from omni_core.families.flux.seeded import flux
from omni_core.families.qwen_omni import seeded as qwen_omni
from omni_core.families.stable_diffusion.seeded import sdxl
from omni_core.families.wan.seeded import text_to_video as wan
from omni_core.integrations.explain import kernel_calls
from omni_core.kernels.platforms import open_platform
from omni_core.testing import seeded
from omni_core.testing.pipelines import tiny_unet

PROMPTS = ["a red cat", "the quick brown fox jumps over the lazy dog, " * 3, "why", "one two"]
QUANTIZED_KERNELS = {"int8": "int8_linear", "fp8": "fp8_linear", "int4": "weight_only_linear"}
KERNELS = ("paged_attention", "rope", "group_norm_silu", "experts", *QUANTIZED_KERNELS.values())
"""All that the tests give to `DeviceModelChecks.kernel`."""
PICTURE = {"prompt": "a red cat", "width": 32, "height": 32, "num_inference_steps": 2}
MIB = 2**20


@dataclass
class MemoryPeak:
    bytes: int = 0


def save_language_model(folder, **changes):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_attention_heads": 4}
    config = transformers.Qwen2Config(**seeded.DECODER | sizes | changes, initializer_range=0.05)
    model, tokenizer = transformers.Qwen2ForCausalLM(config).eval(), seeded.qwen_tokenizer()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def save_whisper(folder):
    """An English-only Whisper that writes letters until it reaches its limit."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    controls = ["<|endoftext|>", "<|startoftranscript|>", "<|nospeech|>", "<|notimestamps|>"]
    vocabulary = {word: index for index, word in enumerate([*letters, *controls])}
    end, start, no_speech, no_timestamps = (vocabulary[word] for word in controls)
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": end}
    ids["decoder_start_token_id"] = start
    sizes = {"d_model": 64, "max_target_positions": 12, "max_source_positions": 100}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 1, f"{side}_ffn_dim": 64}
    config = transformers.WhisperConfig(vocab_size=no_timestamps + 8, init_std=0.1, **sizes, **ids)
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **ids, no_timestamps_token_id=no_timestamps, suppress_tokens=[end, start, no_speech]
    )
    model.model.decoder.embed_tokens.weight[end:] = 0
    model.save_pretrained(folder)
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    features = transformers.WhisperFeatureExtractor(chunk_length=2)
    transformers.WhisperProcessor(features, tokenizer).save_pretrained(folder)


def ddim(size):
    """A pipeline whose whole denoiser is replayed as a graph."""
    return diffusers.DDIMPipeline(tiny_unet(), diffusers.DDIMScheduler())


def tokens_of(omni, prompts, count, **options):
    answers = [[] for _ in prompts]
    for chunk in omni.stream(prompts, min_tokens=count, max_tokens=count, **options):
        if isinstance(chunk, Text):
            answers[chunk.request] += chunk.tokens
    return answers


class DeviceModelChecks:
    platform: str
    is_rehearsal: bool
    """A rehearsal makes fewer tokens, and plans smaller models."""

    def kernel(self, work):
        """The name of the kernel that must do one of `KERNELS`."""
        raise NotImplementedError

    def measuring_memory(self):
        """A context that yields a `MemoryPeak`, and sets it to the most that was added."""
        raise NotImplementedError

    @property
    def token_count(self):
        return 5 if self.is_rehearsal else 24

    def test_the_device_works_after_a_failed_capture(self):
        platform = open_platform(self.platform).platform
        x = torch.ones(4, device=platform.device())
        waits = Captured(lambda x: x * x.sum().item(), platform)
        assert [waits(x).tolist() for _ in range(3)] == [[4.0] * 4] * 3
        assert waits.failure
        assert not torch.get_device_module(x.device).is_current_stream_capturing()
        assert torch.randn(4, device=x.device).isfinite().all()  # torch 2.11 breaks its generator.
        doubles = Captured(lambda x: x * 2, platform)
        assert [doubles(x).tolist() for _ in range(3)] == [[2.0] * 4] * 3
        assert doubles.replays == 1

    def test_a_graph_outlives_an_earlier_one_whose_memory_is_given_back(self):
        platform = open_platform(self.platform).platform
        x = torch.randn(8, 4096, device=platform.device())  # Such a product uses a workspace.
        expected = x @ x.T
        graphs = [platform.capture(lambda: x @ x.T) for _ in range(2)]
        replay, output = graphs.pop()
        graphs.clear()
        torch.get_device_module(x.device).empty_cache()
        replay()
        torch.testing.assert_close(output.cpu(), expected.cpu(), rtol=1e-3, atol=0.1)

    @pytest.mark.parametrize(
        ("quantization", "allowed_gap"), [(None, 0.01), ("int8", 0.02), ("fp8", 0.1), ("int4", 0.3)]
    )
    def test_greedy_tokens_are_the_likeliest(self, quantization, allowed_gap, tmp_path):
        model, tokenizer = save_language_model(tmp_path)
        count = self.token_count
        with Omni(tmp_path, platform=self.platform, quantization=quantization) as omni:
            answers = tokens_of(omni, PROMPTS, count, temperature=0)
            calls = kernel_calls(omni)
        assert calls[self.kernel("paged_attention")]
        assert calls[self.kernel(QUANTIZED_KERNELS.get(quantization, "rope"))]
        assert calls["replayed"]

        gaps = []
        for prompt, answer in zip(PROMPTS, answers, strict=True):
            chat = [{"role": "user", "content": prompt}]
            given = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            logits = model(torch.tensor([given + answer])).logits[0, -count - 1 : -1]
            logits[:, tokenizer.eos_token_id] = logits.min()  # `min_tokens` forbids it.
            # How far each token's logit is below the best. A token drawn at random would give 2.8.
            gaps += ((logits.amax(1) - logits[range(count), answer]) / logits.std(1)).tolist()
        assert np.mean(gaps) < allowed_gap

    # A vendor's product may round differently in a batch, which in half precision can tip a tie.
    @pytest.mark.parametrize(("dtype", "may_differ"), [("float32", 0), ("auto", 1)])
    def test_a_seed_gives_the_same_tokens_alone_and_in_a_batch(
        self, dtype, may_differ, tmp_path, record_property
    ):
        save_language_model(tmp_path)
        count, options = self.token_count // 2 + 2, {"seed": 3, "temperature": 1.0, "top_p": 0.9}
        settings = {"dtype": dtype, "enable_prefix_caching": False}
        with Omni(tmp_path, platform=self.platform, **settings) as omni:
            together = tokens_of(omni, PROMPTS, count, **options)
            alone = [tokens_of(omni, [prompt], count, **options)[0] for prompt in PROMPTS]
            assert tokens_of(omni, PROMPTS[:1], count, **options | {"seed": 4}) != alone[:1]
            assert kernel_calls(omni)["replayed"]
        differing = sum(one != other for one, other in zip(together, alone, strict=True))
        record_property("answers_that_differ", differing)
        assert differing <= may_differ

    @pytest.mark.parametrize(
        ("build", "options", "offload", "work"),
        [
            (ddim, {"num_inference_steps": 4}, "none", "group_norm_silu"),
            (flux, PICTURE, "none", "rope"),
            (sdxl, PICTURE, "module", "group_norm_silu"),
            (wan, PICTURE | {"num_frames": 5}, "layer", "rope"),
        ],
        ids=["ddim", "flux", "sdxl", "wan"],
    )
    def test_diffusion_agrees_with_the_cpu(
        self, build, options, offload, work, tmp_path, record_property
    ):
        seeded.save_pipeline(build, tmp_path)

        def pixels(omni, seed):
            (result,) = omni.generate(seed=seed, **options)
            return np.array(result.videos[0].frames if result.videos else result.images[0], float)

        with Omni(tmp_path, platform=self.platform, offload=offload) as omni:
            ours, another = pixels(omni, 0), pixels(omni, 1)
            calls, dtype = kernel_calls(omni), omni.status()["stages"][0]["effective"]["dtype"]
        assert calls[self.kernel(work)]
        assert calls["replayed"] or build is not ddim
        # A seed's noise depends on the dtype, so the CPU has the same one.
        with Omni(tmp_path, platform="reference", dtype=dtype) as omni:
            expected = pixels(omni, 0)
        share = abs(ours - expected).mean() / abs(ours - another).mean()
        record_property("share_of_another_seeds_difference", share)
        assert share < 0.2

    def test_whisper_agrees_with_the_cpu(self, tmp_path):
        save_whisper(tmp_path)
        sound = (np.sin(np.arange(16000, dtype=np.float32) / 10), 16000)

        def transcribe(platform, dtype):
            with Omni(tmp_path, platform=platform, dtype=dtype) as omni:
                return omni.generate(input=sound, vad=False)[0].text, kernel_calls(omni)

        expected, _ = transcribe("reference", "float32")
        assert len(expected) > 3
        assert transcribe(self.platform, "float32")[0] == expected
        text, calls = transcribe(self.platform, "auto")
        assert text[0] == expected[0]  # Later, rounding may tip a tie.
        attention_kernels = open_platform(self.platform).ranking("attention")[:-1]
        assert any(calls[kernel.name] for kernel in attention_kernels)

    @pytest.mark.parametrize("name", ["qwen3_omni", "qwen2_5_omni"])
    def test_qwen_omni_answers_and_speaks(self, name, tmp_path):
        getattr(qwen_omni, f"save_{name}")(tmp_path)
        talker = {"default_sampling_params": {"max_tokens": self.token_count}}
        request = {"seed": 0, "max_tokens": 4, "temperature": 0}
        with Omni(tmp_path, platform=self.platform, stage_overrides={1: talker}) as omni:
            (result,) = omni.generate("Tell me a story.", **request)
            calls = kernel_calls(omni)
        sound = np.concatenate([audio.waveform for audio in result.audios], axis=-1)
        assert np.isfinite(sound).all()
        assert sound.std() > 0
        assert calls[self.kernel("paged_attention")]
        assert calls["replayed"]
        assert calls[self.kernel("experts")] or name != "qwen3_omni"

        stock = qwen_omni.load_stock(tmp_path).thinker
        processor = transformers.AutoProcessor.from_pretrained(tmp_path)
        chat = [{"role": "user", "content": [{"type": "text", "text": "Tell me a story."}]}]
        logits = stock(**qwen_omni.stock_inputs(processor, chat)).logits[0, -1]
        likeliest = processor.tokenizer.batch_decode(logits.topk(2).indices[:, None])
        assert result.text.startswith(tuple(likeliest))

    @pytest.fixture
    def check_plan(self, tmp_path, capsys, record_property):
        """Fails if a request takes more than `omni plan` expects, or far less."""

        def check(settings, request, *flags):
            capsys.readouterr()
            overrides = json.dumps({"0": settings})
            command = ["plan", str(tmp_path), "--platform", self.platform, "--json", *flags]
            assert main([*command, "--stage-overrides", overrides]) == 0
            (stage,) = json.loads(capsys.readouterr().out)["stages"]
            expected = stage.get("expected_peak_bytes") or stage["memory_estimate"]["needed_bytes"]
            gc.collect()
            with (
                self.measuring_memory() as peak,
                Omni(tmp_path, platform=self.platform, **settings) as omni,
            ):
                omni.generate(seed=0, **request)
            record_property("expected_bytes", expected)
            record_property("measured_bytes", peak.bytes)
            # The plan leaves small fixed tables, and libraries' workspaces, to its margin.
            workspaces = (16 if self.is_rehearsal else 128) * MIB
            assert peak.bytes <= 1.1 * expected + workspaces
            assert expected <= 2 * peak.bytes + 256 * MIB

        return check

    @pytest.mark.parametrize("offload", ["none", "layer"])
    def test_the_plan_foresees_a_pictures_peak(self, offload, tmp_path, check_plan):
        size, side = (1, 32) if self.is_rehearsal else (16, 1024)  # The VAE then has real widths.
        seeded.save_pipeline(flux, tmp_path, size)
        request = PICTURE | {"width": side, "height": side}
        check_plan({"offload": offload}, request, "--size", f"{side}x{side}")

    def test_the_plan_foresees_the_text_engines_peak(self, tmp_path, check_plan):
        large = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 6}
        save_language_model(tmp_path, **{} if self.is_rehearsal else large)
        settings = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 256}
        settings["kv_cache_memory_bytes"] = (1 if self.is_rehearsal else 256) * MIB
        check_plan(settings, {"prompt": PROMPTS, "max_tokens": self.token_count})
