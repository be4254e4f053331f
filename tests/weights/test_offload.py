"""The module and layer strategies: on the CPU, and on a stand-in for an accelerator."""

import copy
import threading
from contextlib import nullcontext

import diffusers
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounter
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core import explain, optimize
from omni_core.api import InputError
from omni_core.integrations.explain import kernel_calls
from omni_core.integrations.routing import components
from omni_core.weights.memory import pages
from omni_core.weights.offload import host
from omni_core.weights.offload.structure import blocks_of
from support import error, models, pipelines, token_models
from support.device import Event, Strict, device
from support.loras import save_lora

pytestmark = pytest.mark.filterwarnings("ignore")

RESIDENT = {"mode": "layer", "layer_options": {"dit": {"resident_layers": 1}}}
each_strategy = pytest.mark.parametrize("offload", ["module", "layer", RESIDENT], ids=str)
each_platform = pytest.mark.parametrize("platform", ["cpu", "device"])


@pytest.fixture
def gpu():
    with device() as platform:
        yield platform


def build(name="wan22"):
    torch.manual_seed(0)
    pipeline = getattr(pipelines, f"{name}_pipeline")()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def run(pipeline, **changes):
    options = {"width": 16, "height": 16, "num_inference_steps": 3, "max_sequence_length": 8}
    options |= {"num_frames": 1} if isinstance(pipeline, diffusers.WanPipeline) else {}
    generator = torch.Generator().manual_seed(1)
    return pipeline(prompt="a cat", generator=generator, output_type="pt", **options | changes)[0]


def weights(obj):
    parts = components(obj).items()
    return {(name, k): v.clone() for name, part in parts for k, v in part.state_dict().items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


@each_platform
@pytest.mark.parametrize("offload", ["module", "layer"])
@pytest.mark.parametrize("family", ["wan", "flux", "qwen_image", "z_image", "h3"])
def test_each_family_gives_the_resident_result(gpu, family, offload, platform):
    model, call = getattr(token_models, family)()
    expected, before = call(optimize(model, platform=platform)), weights(model)
    optimize(model, offload=offload)
    with Strict(gpu) if platform == "device" else nullcontext():
        assert torch.equal(call(model), expected)
        assert torch.equal(call(model), expected)
    assert f"{offload} offload" in explain(model)
    assert same(weights(model), before)


def test_a_unet_keeps_its_fused_kernels():
    unet, x = optimize(models.unet()), torch.randn(1, 3, 16, 16)
    expected, calls = unet(x, 5).sample, kernel_calls(unet)
    assert torch.equal(optimize(unet, offload="layer")(x, 5).sample, expected)
    assert kernel_calls(unet) == calls + calls


def test_a_language_model_with_tied_weights_generates_alike(gpu):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=32, num_hidden_layers=3, tie_word_embeddings=True
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 4, 5]])
    expected = model.generate(prompt, max_new_tokens=5)
    for offload in ("layer", "module"):
        optimize(model, platform="device", offload=offload)
        with Strict(gpu):
            assert torch.equal(model.generate(prompt, max_new_tokens=5), expected)


def test_layers_are_prefetched_one_ahead_and_only_the_running_one_is_held(gpu):
    model = pipelines.wan_transformer(num_layers=4)
    call, seen = token_models.wan()[1], []
    optimize(model, platform="device", offload=RESIDENT)

    def look(*_):
        seen.append({name.split(".")[1] for name in gpu.holds(model) if name.startswith("blocks.")})

    for block in model.blocks:
        block.ffn.register_forward_pre_hook(look)
    call(model)
    call(model)
    assert seen == [{"0"}, {"0", "1"}, {"0", "2"}, {"0", "3"}] * 2
    assert gpu.prefetched == 5 * len(list(model.blocks[0].parameters()))
    assert not any(map(gpu.is_pinned, model.buffers()))
    assert sum(slab.nbytes for slab in gpu.pinned) < 1.3 * 3 * 4096 * gpu.prefetched / 5


def test_one_component_is_on_the_device_at_a_time(gpu):
    pipeline, seen = optimize(build(), platform="device", offload="module"), []
    parts = components(pipeline)

    def look(*_):
        held = sorted(name for name, part in parts.items() if gpu.holds(part))
        seen.extend([held] * (held not in seen))

    inner = [pipeline.text_encoder.encoder.block[0], pipeline.vae.decoder]
    for layer in (*inner, pipeline.transformer.blocks[0], pipeline.transformer_2.blocks[0]):
        layer.register_forward_pre_hook(look)
    run(pipeline)
    assert seen == [
        ["text_encoder", "vae"],
        ["transformer", "vae"],
        ["transformer_2", "vae"],
        ["vae"],
    ]
    assert pipeline._execution_device == gpu.device()
    with Strict(gpu):
        pipeline.text_encoder.encoder(torch.tensor([[2, 3]]))


def test_only_the_chosen_components_are_offloaded(gpu):
    offload = {"mode": "layer", "components": ["text_encoder"]}
    pipeline = optimize(build(), platform="device", offload=offload)
    assert any(map(gpu.is_pinned, pipeline.text_encoder.parameters()))
    assert not any(map(gpu.is_pinned, pipeline.transformer.parameters()))


@pytest.mark.parametrize("short", [False, True])
def test_without_pinned_memory_a_device_reads_from_the_host_or_from_files(gpu, monkeypatch, short):
    model, call = token_models.wan()
    expected = call(optimize(model, platform="device"))
    if short:
        monkeypatch.setattr(host, "free_on_host", lambda: -1)
    optimize(model, offload={"mode": "layer", "pin_memory": short})
    assert torch.equal(call(model), expected)
    assert not gpu.pinned
    assert pages.is_mapped(model.blocks[0].ffn.net[2].weight) == short


def test_a_staging_buffer_is_filled_only_after_the_device_has_read_it(gpu, monkeypatch):
    model, call, events = (
        pipelines.wan_transformer(num_layers=4, ffn_dim=1024),
        token_models.wan()[1],
        [],
    )
    expected = call(optimize(model, platform="device"))
    size = sum(weight.nbytes for weight in model.blocks.parameters())
    monkeypatch.setattr(host, "free_on_host", lambda: size)
    monkeypatch.setattr(host, "_is_in_file", lambda weight: True)  # So none counts as on the host.
    optimize(model, offload="layer")

    def buffer_of(tensor):
        return [slab.data_ptr() for slab in gpu.pinned].index(tensor.untyped_storage().data_ptr())

    class Arrival(Event):
        def __init__(self, device):
            super().__init__(device)
            self.buffer = buffer_of(self.copies[0][1]) if self.copies else None
            events.extend([f"queue {self.buffer}"] * bool(self.copies))

        def synchronize(self):
            events.append(f"wait {self.buffer}")

    class Fills(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.copy_.default and gpu.is_pinned(args[0]):
                fill = f"fill {buffer_of(args[0])}"
                events.extend([fill] * (events[-1:] != [fill]))
            return function(*args, **kwargs or {})

    monkeypatch.setattr(gpu, "event", lambda: Arrival(gpu))
    for index, block in enumerate(model.blocks):
        block.ffn.register_forward_pre_hook(lambda *_, index=index: events.append(f"run {index}"))
    with Fills():
        assert torch.equal(call(model), expected)
    assert ", ".join(events) == (
        "fill 0, queue 0, fill 1, queue 1, run 0, wait 0, fill 0, queue 0, run 1, "
        "wait 1, fill 1, queue 1, run 2, wait 0, fill 0, queue 0, run 3"
    )
    assert sum(slab.nbytes for slab in gpu.pinned) < size


@each_platform
@each_strategy
def test_adapters_switch_as_they_do_when_resident(gpu, tmp_path, offload, platform):
    resident = optimize(build(), platform=platform)
    pipeline = optimize(build(), platform=platform, offload=offload)
    base, plain = weights(pipeline), run(pipeline)
    parts = {name: part for name, part in components(build()).items() if name != "transformer_2"}
    del parts["vae"]
    outputs = []
    for seed in (1, 2):
        save_lora(path := tmp_path / f"{seed}.safetensors", parts, seed)
        optimize(pipeline, lora=path)
        with Strict(gpu) if platform == "device" else nullcontext():
            outputs.append(run(pipeline))
        assert torch.equal(outputs[-1], run(optimize(resident, lora=path)))
        assert same(weights(pipeline), weights(resident))
    assert min(error(outputs[0], plain), error(*outputs)) > 1e-3
    assert torch.equal(run(optimize(pipeline, lora=[])), plain)
    assert same(weights(pipeline), base)
    assert same(weights(optimize(resident, lora=False)), base)


@each_platform
@pytest.mark.parametrize("compile_first", [False, True])
@pytest.mark.parametrize("offload", ["module", "layer"])
def test_two_compiled_transformers_serve_two_requests(gpu, offload, compile_first, platform):
    torch.compiler.reset()
    expected, pipeline = run(optimize(build(), platform=platform)), build()
    counter = CompileCounter()

    def compile_blocks():
        for model in (pipeline.transformer, pipeline.transformer_2):
            model.compile_repeated_blocks(fullgraph=True, backend=counter)

    steps = [lambda: optimize(pipeline, platform=platform, offload=offload), compile_blocks]
    for step in steps[::-1] if compile_first else steps:
        step()
    assert error(run(pipeline), expected) < 1e-5
    graphs = counter.frame_count
    assert error(run(pipeline), expected) < 1e-5
    assert 0 < counter.frame_count == graphs <= 2


@pytest.mark.parametrize("offload", ["module", "layer"])
def test_a_model_that_is_compiled_whole_still_loads_its_adapted_weights(tmp_path, offload):
    torch.compiler.reset()
    model, call = token_models.wan()
    save_lora(path := tmp_path / "a.safetensors", {"transformer": model})
    expected = call(optimize(copy.deepcopy(model), lora=path))
    counter = CompileCounter()
    compiled = torch.compile(optimize(model, offload=offload, lora=path), backend=counter)
    assert error(call(compiled), expected) < 1e-5
    assert error(call(compiled), expected) < 1e-5
    assert counter.op_count > 50


@each_platform
@each_strategy
def test_an_interrupt_leaves_the_weights_and_the_next_request_as_they_were(gpu, offload, platform):
    pipeline = optimize(build("flux"), platform=platform, offload=offload)
    before, expected = weights(pipeline), run(pipeline)

    def interrupt(*_):
        raise KeyboardInterrupt

    layer = pipeline.transformer.single_transformer_blocks[0].proj_out
    with layer.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(pipeline)
    assert same(weights(pipeline), before)
    assert torch.equal(run(pipeline), expected)


@each_platform
def test_strategies_replace_each_other(gpu, platform):
    pipeline = optimize(build("flux"), platform=platform)
    expected, before = run(pipeline), weights(pipeline)
    attributes = [set(vars(module)) for module in pipeline.transformer.modules()]
    for offload, mode in [
        ("layer", torch.inference_mode),
        ("module", nullcontext),
        (False, nullcontext),
    ]:
        with mode():
            optimize(pipeline, offload=offload)
            assert torch.equal(run(pipeline), expected)
    assert same(weights(pipeline), before)
    assert [set(vars(module)) for module in pipeline.transformer.modules()] == attributes
    assert not any(map(gpu.is_pinned, pipeline.transformer.parameters()))


def test_threads_take_turns(tmp_path):
    model, call = token_models.wan()
    save_lora(path := tmp_path / "a.safetensors", {"transformer": model})
    expected, outputs = call(optimize(model, offload="layer", lora=path)), []

    @torch.no_grad()
    def work():
        outputs.extend(call(model) for _ in range(10))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outputs) == 30
    assert all(error(output, expected) < 1e-6 for output in outputs)


def mapped_bytes():
    with open("/proc/self/status") as status:  # noqa: PTH123
        return int(status.read().partition("RssFile:")[2].split()[0]) * 1024


def test_a_checkpoints_pages_are_released_but_a_users_writes_are_not(tmp_path):
    pipelines.wan_transformer(ffn_dim=2**15, num_layers=8).save_pretrained(tmp_path)
    call = token_models.wan()[1]
    resident, model = (diffusers.WanTransformer3DModel.from_pretrained(tmp_path) for _ in "ab")
    call(optimize(resident))
    optimize(model, offload="layer")
    before = mapped_bytes()
    assert torch.equal(call(model), call(resident))
    assert mapped_bytes() - before < sum(p.nbytes for p in model.parameters()) / 3
    for each in (resident, model):
        each.blocks[1].ffn.net[2].weight.data.mul_(2)
    assert torch.equal(call(model), call(resident))
    assert torch.equal(call(model), call(resident))


def test_blocks_are_those_that_the_model_names_or_lists():
    kinds = {type(block).__name__ for block in blocks_of(models.conditional_unet())}
    assert kinds == {"ResnetBlock2D", "BasicTransformerBlock"}
    unet = models.unet()
    middle = *unet.mid_block.attentions, *unet.mid_block.resnets
    assert blocks_of(unet) == [*unet.down_blocks, *unet.up_blocks, *middle]


def test_what_cannot_be_offloaded_is_refused():
    with pytest.raises(InputError, match=r"Linear has no list of blocks.*auto, none, module\.$"):
        optimize(torch.nn.Linear(2, 2), offload="layer")
    with pytest.raises(InputError, match="has no dit or text_encoder"):
        optimize(models.image_vae(), offload="module")
    model = models.wan_transformer()
    with pytest.raises(InputError, match="`resident_layers` is 3, and WanTransformer3DModel has 2"):
        optimize(model, offload=RESIDENT | {"layer_options": {"dit": {"resident_layers": 3}}})
    model._offload_strategies = ["module"]
    with pytest.raises(InputError, match=r"Layer offload is refused: .* declares"):
        optimize(model, offload="layer")
    assert "not optimized" in explain(model)


def test_placement_has_one_owner():
    model, cpu = models.wan_transformer(), torch.device("cpu")
    model.enable_group_offload(cpu, cpu, num_blocks_per_group=1)
    with pytest.raises(InputError, match="Another library's hooks"):
        optimize(model, offload="layer")
    pipeline = optimize(build(), offload="layer")
    with pytest.raises(InputError, match="offload=False"):
        pipeline.enable_model_cpu_offload(device="cpu")
    with pytest.raises(InputError, match="cannot be copied"):
        copy.deepcopy(pipeline.transformer)


def test_a_part_called_directly_loads_its_component(gpu):
    pipeline = optimize(build(), platform="device", offload="module")
    with Strict(gpu):
        pipeline.text_encoder.encoder.embed_tokens(torch.tensor([[1]]))
    assert gpu.holds(pipeline.text_encoder)


def test_weights_written_while_loaded_outlast_offload(gpu):
    model, call = token_models.wan()
    call(optimize(model, platform="device", offload="module"))
    model.load_state_dict({name: value * 1.5 for name, value in model.state_dict().items()})
    written = call(model)
    assert torch.equal(call(optimize(model, offload=False)), written)


def test_a_later_plan_keeps_the_given_tile_size():
    pipeline = optimize(optimize(build(), vae_tiling={"tile": 64}), offload="auto")
    assert pipeline.vae._omni_tiled.tiling.tile == 64
