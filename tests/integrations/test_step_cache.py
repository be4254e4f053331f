"""Step caches give what diffusers' do, with state for each request and guidance pass."""

import copy
import functools
import pickle
import weakref

import diffusers
import pytest
import torch
from diffusers import hooks
from PIL import Image

from omni_core import optimize
from omni_core.api import InputError
from omni_core.config.cache import StepCache, cached_tensor_count, parse_cache
from omni_core.integrations.routing import components
from omni_core.integrations.step_cache import hooks as step_cache
from omni_core.integrations.step_cache import limits
from support import models, pipelines

STEPS = 8
RATIOS = [1.0, 1.0, 1.01, 1.0, 1.2, 1.0, 0.99, 1.0, 1.0, 0.7, 1.0]
FIRST_BLOCK = StepCache("first_block_cache", {"threshold": 0.4})
MAG = StepCache("mag_cache", {"mag_ratios": RATIOS})
BROADCAST = StepCache("pyramid_attention_broadcast", {"spatial_attention_block_skip_range": 2})
SEA = StepCache("sea_cache", {"threshold": 2.0})
TAYLOR = StepCache("taylorseer_cache", {"disable_cache_before_step": 1, "cache_interval": 3})
WAN_TAYLOR = StepCache(TAYLOR.backend, {**TAYLOR.options, "cache_identifiers": [r".*\.attn1"]})
ON_FLUX = [FIRST_BLOCK, MAG, BROADCAST, TAYLOR]
CASES = [("flux", cache) for cache in (FIRST_BLOCK, TAYLOR)]
CASES += [("wan21", MAG), *(("wan22", one) for one in (FIRST_BLOCK, BROADCAST, SEA, WAN_TAYLOR))]


def label(value):
    return getattr(value, "backend", None)


each_case = pytest.mark.parametrize(("family", "cache"), CASES, ids=label)
each_backend = pytest.mark.parametrize(("family", "cache"), CASES[1:-1], ids=label)
each_on_flux = pytest.mark.parametrize("cache", ON_FLUX, ids=label)


def build(family, cache=None):
    torch.manual_seed(0)
    pipeline = getattr(pipelines, f"{family}_pipeline")()
    pipeline.set_progress_bar_config(disable=True)
    return put(pipeline, cache)


def put(obj, cache):
    step_cache.install(obj, components(obj), cache)
    return obj


def run(pipeline, prompt="a red cat", guided=False, **changes):
    options = {"width": 32, "height": 32, "num_inference_steps": STEPS, "max_sequence_length": 8}
    if isinstance(pipeline, diffusers.WanPipeline):
        options |= {"num_frames": 1, "guidance_scale": 3.0 if guided else 1.0}
    elif guided:
        options["true_cfg_scale"] = 3.0
    if guided:
        options["negative_prompt"] = "dog"
    options |= {"generator": torch.Generator().manual_seed(1), "output_type": "latent"}
    return pipeline(prompt=prompt, **options | changes)[0]


def transformers_of(pipeline):
    return [model for name, model in components(pipeline).items() if "transformer" in name]


def by_hand(pipeline, cache, steps=STEPS):
    config_class, extra = {
        "first_block_cache": (hooks.FirstBlockCacheConfig, {}),
        "mag_cache": (hooks.MagCacheConfig, {"num_inference_steps": steps}),
        "sea_cache": (hooks.SeaCacheConfig, {}),
        "taylorseer_cache": (hooks.TaylorSeerCacheConfig, {}),
        "pyramid_attention_broadcast": (
            hooks.PyramidAttentionBroadcastConfig,
            {"current_timestep_callback": lambda: pipeline.current_timestep},
        ),
    }[cache.backend]
    for model in transformers_of(pipeline):
        model.enable_cache(config_class(**cache.options, **extra))
    return pipeline


def count_work(model):
    """Grows by one whenever the last block's self-attention really runs."""
    calls = []
    queries = [m for name, m in model.named_modules() if name.endswith(("attn.to_q", "1.to_q"))]
    queries[-1].register_forward_hook(lambda *_: calls.append(1))
    return calls


def interrupt(pipeline, at, **options):
    def stop(pipeline, step, timestep, tensors):
        if step == at:
            raise KeyboardInterrupt
        return tensors

    with pytest.raises(KeyboardInterrupt):
        run(pipeline, "dog", callback_on_step_end=stop, **options)


@each_case
def test_equals_diffusers_and_skips_work(family, cache):
    pipeline = build(family, cache)
    work = [count_work(model) for model in transformers_of(pipeline)]
    assert step_cache.describe(pipeline) == cache.backend
    guided = cache != BROADCAST  # There, diffusers mixes the two passes up.
    expected = run(by_hand(build(family), cache), guided=guided)
    assert torch.equal(run(pipeline, guided=guided), expected)
    calls, done = STEPS * (1 + guided), sum(map(len, work))
    assert all(work)
    assert done < calls
    assert f"in {calls - done} of {calls} denoiser calls" in step_cache.describe(pipeline)


@each_backend
def test_requests_do_not_affect_each_other(family, cache):
    pipeline = build(family, cache)
    run(pipeline)
    other = {"width": 48, "num_inference_steps": 6, "prompt": ["a cat", "a dog"]}
    assert torch.equal(run(pipeline, **other), run(by_hand(build(family), cache, 6), **other))
    expected = run(build(family, cache), guided=True)
    for step in (0, STEPS - 2):
        interrupt(pipeline, step, guided=True)
        assert torch.equal(run(pipeline, guided=True), expected)


@each_backend
def test_works_on_an_optimized_pipeline_and_leaves_no_trace(family, cache):
    def attributes():
        return [
            (set(vars(m)), vars(m).get("forward"), len(m._forward_pre_hooks), len(m._forward_hooks))
            for model in transformers_of(pipeline)
            for m in model.modules()
        ]

    pipeline = optimize(build(family))
    plain = run(pipeline)
    before = attributes()
    cached = run(put(pipeline, cache))
    assert step_cache.installed(pipeline) == cache
    assert not torch.allclose(cached, plain, atol=1e-3)
    torch.testing.assert_close(cached, run(build(family, cache)), atol=5e-3, rtol=0)
    put(pipeline, None)
    assert attributes() == before
    assert step_cache.installed(pipeline) is step_cache.describe(pipeline) is None
    assert torch.equal(run(pipeline), plain)


@each_on_flux
def test_passes_keep_apart_even_if_the_pipeline_names_none(cache):
    """With equal prompts both passes give the same, unless one sees the other's state."""
    pipeline = build("flux", cache)
    sibling = diffusers.FluxImg2ImgPipeline.from_pipe(pipeline)
    sibling.scheduler = copy.deepcopy(pipeline.scheduler)
    sibling.set_progress_bar_config(disable=True)
    picture = {"image": Image.new("RGB", (32, 32), "red"), "strength": 0.75}
    interrupt(pipeline, 1)
    work = count_work(pipeline.transformer)
    for caller, options, steps in [(sibling, picture, 6), (pipeline, {}, STEPS)]:
        work.clear()
        single = run(caller, "dog", **options)
        done = len(work)
        assert done < steps
        assert torch.equal(run(caller, "dog", guided=True, **options), single)
        assert len(work) == 3 * done


def test_image_to_image_reads_the_end_of_the_ratios():
    ratios = [9.0] * 4 + [1.0] * 4
    pipeline = build("flux", StepCache("mag_cache", {"mag_ratios": ratios}))
    work = count_work(pipeline.transformer)
    sibling = diffusers.FluxImg2ImgPipeline.from_pipe(pipeline)
    run(sibling, image=Image.new("RGB", (32, 32)), strength=0.5)
    assert len(work) == 1


@pytest.mark.parametrize("cache", [FIRST_BLOCK, BROADCAST], ids=label)
def test_state_is_freed(cache):
    def watch(block, inputs, output):
        outputs.append(weakref.ref(output))

    pipeline, outputs = build("wan21", cache), []
    block = pipeline.transformer.blocks[0]
    (block if cache == FIRST_BLOCK else block.attn1).register_forward_hook(watch)
    run(pipeline, guided=True)
    assert not any(output() is not None for output in outputs)
    interrupt(pipeline, 3, guided=True)
    assert any(output() is not None for output in outputs)
    step_cache.reset(pipeline)
    assert not any(output() is not None for output in outputs)


def test_a_bare_model():
    def call(timestep, width=4):
        with torch.no_grad(), model.cache_context("cond"):
            model(torch.ones(1, 16, 1, 4, width), torch.tensor([timestep]), torch.ones(1, 3, 32))
        return len(work)

    pipeline = build("wan21")
    model = put(pipeline.transformer, StepCache("first_block_cache", {"threshold": 1e9}))
    work = count_work(model)
    assert [call(900), call(800), call(800), call(700), call(600, width=6)] == [1, 1, 2, 2, 3]
    step_cache.reset(model)
    assert call(500, width=6) == 4
    with pytest.raises(InputError, match="cache_context"):
        model(torch.ones(1, 16, 1, 4, 4), torch.tensor([400]), torch.ones(1, 3, 32))
    put(model, MAG)
    assert torch.equal(run(pipeline), run(build("wan21", MAG)))


def test_text_keys_and_values_are_computed_once():
    def call(timestep):
        with torch.no_grad(), model.cache_context("cond"):
            inputs = {"encoder_hidden_states": text, "timestep": torch.tensor([timestep])}
            return model(image, [(1, 2, 2)], **inputs).sample

    torch.manual_seed(0)
    model = diffusers.NucleusMoEImageTransformer2DModel(
        in_channels=8,
        num_layers=2,
        num_attention_heads=2,
        attention_head_dim=16,
        joint_attention_dim=12,
        axes_dims_rope=(4, 6, 6),
        mlp_ratio=12.0,
        moe_enabled=False,
    ).eval()
    image, text, work = torch.randn(1, 4, 8), torch.randn(1, 3, 12), []
    expected = call(0.5)
    put(model, StepCache("text_kv_cache"))
    model.transformer_blocks[1].attn.add_k_proj.register_forward_hook(lambda *_: work.append(1))
    call(0.9)
    assert torch.equal(call(0.5), expected)
    assert len(work) == 1


def test_replacing_is_all_or_nothing(monkeypatch):
    def fail_once(config):
        monkeypatch.undo()
        hooks.apply_sea_cache(pipeline.transformer_2, config)
        raise MemoryError

    pipeline = put(build("wan22", BROADCAST), FIRST_BLOCK)
    expected = run(build("wan22", FIRST_BLOCK))
    with pytest.raises(InputError, match="two transformers"):
        put(pipeline, MAG)
    monkeypatch.setitem(vars(pipeline.transformer_2), "enable_cache", fail_once)
    with pytest.raises(MemoryError):
        put(pipeline, SEA)
    assert step_cache.installed(pipeline) == FIRST_BLOCK
    assert torch.equal(run(pipeline), expected)


def test_other_wrappers_are_kept():
    pipeline = build("wan21")
    model, block = pipeline.transformer, pipeline.transformer.blocks[1]
    inner = model.forward = functools.partial(model.forward)
    put(put(pipeline, SEA), None)
    assert model.forward is inner
    put(pipeline, SEA)
    block.forward = functools.partial(block.forward)
    with pytest.raises(InputError, match="wrapped its layers since"):
        put(pipeline, None)


def test_compiled_blocks():
    pipeline = build("wan21", StepCache("first_block_cache", {"threshold": 1e9}))
    expected = run(pipeline, num_inference_steps=2)
    # Tracing every block would take long. The last one both records and skips.
    pipeline.transformer.blocks[-1].compile(backend="eager")
    try:
        assert torch.equal(run(pipeline, num_inference_steps=2), expected)
    finally:
        torch.compiler.reset()


@pytest.mark.parametrize("whole", [False, True])
def test_compilation_that_cannot_work_is_refused(whole):
    pipeline = build("wan21")
    if whole:
        pipeline.transformer = torch.compile(pipeline.transformer, backend="eager", fullgraph=True)
    else:
        pipeline.transformer.compile_repeated_blocks(backend="eager", fullgraph=True)
    with pytest.raises(InputError, match="without `fullgraph`"):
        put(pipeline, FIRST_BLOCK)
    with pytest.raises(InputError, match=r"switch torch\.compile off"):
        put(pipeline, MAG)


def test_a_copy_is_refused():
    pipeline = build("wan21", FIRST_BLOCK)
    with pytest.raises(InputError, match="cannot be copied"):
        copy.deepcopy(pipeline.transformer)
    copy.deepcopy(put(pipeline, None).transformer)


def test_accelerates_offload():
    pipeline = build("wan21")
    pipeline.enable_model_cpu_offload(device="cpu")
    with pytest.raises(InputError, match="accelerate"):
        put(pipeline, SEA)
    run(put(pipeline, FIRST_BLOCK))
    interrupt(pipeline, 2)
    assert torch.equal(run(pipeline), run(build("wan21", FIRST_BLOCK)))


def test_a_cache_switched_by_hand():
    pipeline = build("wan21", FIRST_BLOCK)
    pipeline.transformer.disable_cache()
    assert step_cache.installed(pipeline) is None
    assert torch.equal(run(pipeline), run(build("wan21")))
    with pytest.raises(InputError, match="disable_cache"):
        put(by_hand(pipeline, SEA), FIRST_BLOCK)
    assert put(pipeline, None).transformer.is_cache_enabled
    assert torch.equal(run(pipeline), run(by_hand(build("wan21"), SEA)))


def test_saved_pipelines_load_again(tmp_path):
    for family in ("flux", "wan22"):
        pipeline = build(family, FIRST_BLOCK)
        pipeline.save_pretrained(tmp_path / family)
        loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / family)
        torch.testing.assert_close(run(put(loaded, FIRST_BLOCK)), run(pipeline))


def flux2():
    return diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1)


def vace():
    return pipelines.wan_transformer("WanVACETransformer3DModel", vace_layers=[0])


def ovis():
    return diffusers.OvisImageTransformer2DModel(num_layers=1, num_single_layers=1)


def wan_cache(backend, **options):
    return StepCache(backend, options), diffusers.WanPipeline, pipelines.wan_transformer


@pytest.mark.parametrize(
    ("cache", "pipeline_class", "make", "message"),
    [
        (FIRST_BLOCK, None, models.unet, "no step cache for a UNet2DModel. Or leave"),
        (FIRST_BLOCK, None, ovis, "how to skip Ovis.*takes taylorseer_cache"),
        (FIRST_BLOCK, None, flux2, "what Flux2Transformer2DModel's blocks take"),
        (MAG, None, vace, "`vace_blocks` changes"),
        (MAG, None, lambda: pipelines.wan_transformer(num_layers=1), "two or more"),
        (BROADCAST, None, pipelines.wan_transformer, "Give the pipeline"),
        (SEA, None, flux2, "only Cosmos 3 and Wan"),
        (SEA, diffusers.WanImageToVideoPipeline, pipelines.wan_transformer, "noise level"),
        (*wan_cache("mag_cache"), "needs this checkpoint's `mag_ratios`.*takes first_block"),
        (*wan_cache("mag_cache", num_inference_steps=4), "from each request"),
        (*wan_cache("text_kv_cache"), "only Nucleus"),
        (*wan_cache("taylorseer_cache"), r'such as \["blocks.\[0-9\]\+.attn1"'),
        (*wan_cache("taylorseer_cache", cache_identifiers=["blocks"]), "no layer"),
        (*wan_cache("taylorseer_cache", cache_identifiers=["("]), "regular expressions"),
        (*wan_cache("taylorseer_cache", disable_cache_before_step=0), "from 1 to"),
        (*wan_cache(BROADCAST.backend, temporal_attention_block_skip_range=2), "no temporal"),
        (*wan_cache(BROADCAST.backend, cross_attention_timestep_skip_range=[1, 9]), "do nothing"),
        (*wan_cache("first_block_cache", treshold=1), "Did you mean 'threshold'"),
        (*wan_cache("first_block_cache", threshold="0.1"), "must be a number"),
        (*wan_cache("first_block_cache", threshold=float("nan")), "must be a number"),
    ],
)
def test_refusals_need_no_weights(cache, pipeline_class, make, message):
    with torch.device("meta"):
        model = make()
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(InputError, match=message):
        limits.check(cache, pipeline_class, {"transformer": model})
    assert [set(vars(module)) for module in model.modules()] == before


def test_a_controlnet_rules_out_skipping_blocks():
    models_by_name = {"transformer": build("flux").transformer, "controlnet": torch.nn.Identity()}
    with pytest.raises(InputError, match=r"`controlnet`.*takes pyramid_attention_broadcast"):
        limits.check(FIRST_BLOCK, diffusers.FluxControlNetPipeline, models_by_name)


def test_spellings():
    cache = StepCache("mag_cache", {"threshold": 0.2, "mag_ratios": [1.0, 0.5]})
    spellings = [
        parse_cache("mag_cache", '{"mag_threshold": 0.2, "mag_ratios": [1.0, 0.5]}'),
        parse_cache({"backend": "mag_cache", "threshold": 0.2, "mag_ratios": (1.0, 0.5)}),
        parse_cache(cache, {"mag_ratios": torch.tensor([1.0, 0.5])}),
        pickle.loads(pickle.dumps(cache)),
        copy.deepcopy(cache),
    ]
    assert set(spellings) == {cache}
    assert parse_cache(cache, {"threshold": 0.3}) != cache
    assert parse_cache("none") is parse_cache(False) is parse_cache(None, "{}") is None


@pytest.mark.parametrize(
    ("value", "config", "message"),
    [
        (None, '{"threshold": 1}', "threshold have no backend"),
        ({"threshold": 1}, None, "--cache-backend"),
        ("first_block", None, "Did you mean 'first_block_cache'"),
        (True, None, "Choose from"),
        ("tea_cache", None, "nearest is 'first_block_cache'"),
        ("sea_cache", "{threshold: 1}", "not JSON"),
        ("sea_cache", "[1]", "must be like"),
        ("mag_cache", {"threshold": 1, "mag_threshold": 2}, "disagree"),
    ],
)
def test_bad_spellings(value, config, message):
    with pytest.raises(InputError, match=message):
        parse_cache(value, config)


def test_held_copies():
    assert cached_tensor_count(FIRST_BLOCK, 40) == cached_tensor_count(FIRST_BLOCK, 4)
    assert cached_tensor_count(BROADCAST, 40) == 40
    assert cached_tensor_count(StepCache(TAYLOR.backend, {"max_order": 2}), 40) == 120
