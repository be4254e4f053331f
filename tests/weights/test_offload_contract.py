"""A backend's offload strategies, written with nothing but the public contract."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

from omni_core import Omni, explain, optimize
from omni_core.api import InputError, OffloadEstimate, OffloadStrategy, OmniError
from omni_core.checkpoints.pipeline import Checkpoint
from omni_core.config.parallel import Parallel
from omni_core.config.settings import resolve
from omni_core.integrations.features import offload_in_force
from omni_core.integrations.routing import components
from omni_core.kernels.platforms import substitute
from omni_core.kernels.reference import ReferencePlatform
from omni_core.kernels.reference_backend import REFERENCE
from omni_core.kernels.selection import Selector
from omni_core.planning.planner import Planner
from omni_core.weights.offload.strategies import strategy_of
from omni_core.weights.offload.structure import declared_strategies, parameter_bytes
from support import token_models
from support.loras import save_lora

pytestmark = pytest.mark.filterwarnings("ignore")

GIB = 2**30
CACHE = {"backend": "first_block_cache", "threshold": 0.4}
REQUEST = {"width": 16, "height": 16, "num_inference_steps": 4, "max_sequence_length": 8}


class Minimal(OffloadStrategy):
    """Keeps each linear layer's weight aside, and NaN in its place, except while it runs."""

    def install(self, components, platform):
        self.parked, self.loads = {}, 0
        for component in components.values():
            for layer in component.modules():
                if isinstance(layer, torch.nn.Linear) and layer not in self.parked:
                    self.parked[layer] = layer.weight.data, layer.forward
                    layer.weight.data = torch.full_like(layer.weight, torch.nan)
                    layer.forward = lambda x, layer=layer: self.run(layer, x)

    def run(self, layer, x):
        self.loads += 1
        return torch.nn.functional.linear(x, self.parked[layer][0], layer.bias)


class Estimating(Minimal):
    def estimate(self, component, platform):
        return OffloadEstimate(resident_bytes=1000, running_bytes=max(component.block_bytes or [0]))


class Complete(Estimating):
    abilities = frozenset({"lora", "step_cache", "ranks"})
    requests = 0

    def uninstall(self, components, platform):
        for layer, (weight, forward) in self.parked.items():
            layer.weight.data, layer.forward = weight, forward

    def start_request(self):
        self.requests += 1

    def describe(self, component):
        return f"{self.requests} requests"


class Deferring(Minimal):
    abilities = frozenset({"deferred_weights"})

    def install(self, components, platform):
        parameters = [p for component in components.values() for p in component.parameters()]
        self.deferred = sum(bool(parameter.isnan().all()) for parameter in parameters)
        for parameter in parameters:
            self.options.materialize(parameter)
        super().install(components, platform)


class Broken(OffloadStrategy):
    def install(self, components, platform):
        raise KeyError("arena")


@contextmanager
def vendor(**strategies):
    """Serves `platform="acme"`."""

    class Acme(ReferencePlatform):
        def offload_strategies(self):
            return {**super().offload_strategies(), **strategies}

    platform = Acme()
    with substitute(Selector(replace(REFERENCE, name="acme"), platform)):
        yield platform


@pytest.fixture
def acme():
    with vendor(minimal=Minimal, complete=Complete, broken=Broken) as platform:
        yield platform


@pytest.fixture
def wan(acme):
    """A model, how to call it, and what it gives when it is resident."""
    model, call = token_models.wan()
    return model, call, call(optimize(model, platform="acme"))


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("flux")


@pytest.fixture(scope="module")
def lora(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("lora") / "a.safetensors"
    transformer = diffusers.FluxTransformer2DModel.from_pretrained(folder / "transformer")
    save_lora(path, {"transformer": transformer})
    return path


def picture(omni, **options):
    return np.asarray(omni.generate("a cat", seed=1, **REQUEST, **options)[0].images[0])


def test_a_platform_has_omnis_strategies_by_default():
    strategies = ReferencePlatform().offload_strategies()
    assert {"layer", "module"} <= strategies.keys()
    assert all(issubclass(strategy, OffloadStrategy) for strategy in strategies.values())


@pytest.mark.parametrize("name", ["layer", "module"])
def test_omnis_strategies_need_only_the_contract(wan, acme, name):
    model, call, expected = wan
    strategy = acme.offload_strategies()[name]()
    strategy.install({"transformer": model}, acme)
    assert torch.equal(call(model), expected)
    assert " loads" in strategy.describe(model)
    with pytest.raises(InputError, match="already serves a model"):
        strategy.install({"transformer": token_models.wan()[0]}, acme)
    strategy.uninstall({"transformer": model}, acme)
    assert strategy.describe(model) is None
    assert torch.equal(call(model), expected)


@pytest.mark.parametrize("offload", ["minimal", {"mode": "minimal"}, Minimal()], ids=type)
def test_a_strategy_with_only_install_works(wan, offload):
    model, call, expected = wan
    optimize(model, offload=offload)
    assert torch.equal(call(model), expected)
    assert strategy_of(model).loads > 0
    assert "WanTransformer3DModel: minimal offload" in explain(model)
    assert torch.equal(call(optimize(model, offload=offload)), expected)
    with pytest.raises(InputError, match=r"'minimal' cannot be removed.*Load the model again"):
        optimize(model, offload="layer")
    assert torch.equal(call(model), expected)
    with pytest.raises(InputError, match="cannot be copied"):
        copy.deepcopy(model)


def test_an_object_need_not_be_one_of_the_platforms():
    model, call = token_models.wan()
    expected, strategy = call(optimize(model)), Complete()
    with pytest.raises(InputError, match=r"Give Complete\(\)"):
        optimize(model, offload=Complete)
    # The strategy runs torch's product in place of the backend's, which rounds differently.
    torch.testing.assert_close(call(optimize(model, offload=strategy)), expected)
    assert strategy.loads > 0
    assert "Complete offload, 0 requests" in explain(model)


def test_a_backend_may_replace_one_of_omnis():
    model, call = token_models.wan()
    with vendor(layer=Complete):
        expected = call(optimize(model, platform="acme"))
        assert torch.equal(call(optimize(model, offload="layer")), expected)
        assert isinstance(strategy_of(model), Complete)


def test_a_backends_strategy_and_omnis_replace_each_other(wan):
    model, call, expected = wan
    attributes = set(vars(model))
    for offload in ("layer", "complete", "module", "complete", "none"):
        assert torch.equal(call(optimize(model, offload=offload)), expected)
        assert offload_in_force(components(model)) == offload
    assert set(vars(model)) == attributes


def test_a_strategy_that_fails_is_named_and_the_earlier_one_stays(wan):
    model, call, expected = wan
    optimize(model, offload="layer")
    with pytest.raises(OmniError, match=r"'broken' failed to install \(KeyError: 'arena'\)"):
        optimize(model, offload="broken")
    assert "layer offload" in explain(model)
    assert torch.equal(call(model), expected)


def test_running_out_of_memory_leaves_the_earlier_strategy_and_nothing_else(wan, monkeypatch):
    model, call, expected = wan
    optimize(model, offload="module")
    attributes = set(vars(model.blocks[0]))

    def fail_once(components, device):
        monkeypatch.undo()
        raise torch.OutOfMemoryError

    monkeypatch.setattr("omni_core.weights.offload.grouped.settle", fail_once)
    with pytest.raises(torch.OutOfMemoryError):
        optimize(model, offload="layer")
    assert "module offload" in explain(model)
    assert set(vars(model.blocks[0])) == attributes
    assert torch.equal(call(model), expected)


def test_a_strategy_is_put_back_on_just_the_components_that_it_had(acme, folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    optimize(pipeline.transformer, platform="acme", offload="layer")
    with pytest.raises(OmniError, match="failed to install"):
        optimize(pipeline, platform="acme", offload="broken")
    assert "layer offload of" in explain(pipeline.transformer)
    assert strategy_of(pipeline.vae) is None


def test_only_library_hooks_that_the_strategy_did_not_bring_are_refused(wan):
    class OnAccelerate(OffloadStrategy):
        def install(self, components, platform):
            add_hook_to_module(model.proj_out, ModelHook())

        def uninstall(self, components, platform):
            remove_hook_from_module(model.proj_out)

    model, call, expected = wan
    optimize(model, offload=OnAccelerate())
    assert torch.equal(call(optimize(model, offload="complete")), expected)
    add_hook_to_module(model.norm_out, ModelHook())
    with pytest.raises(InputError, match="Another library's hooks"):
        optimize(model, offload="layer")


def test_a_pipeline_puts_its_inputs_on_the_device(folder):
    class OnTheHost(OffloadStrategy):
        def install(self, components, platform):
            pass

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    with vendor() as platform:
        platform.device = lambda: torch.device("cpu", 0)
        optimize(pipeline, platform="acme", offload=OnTheHost())
    assert pipeline._execution_device == torch.device("cpu", 0) != pipeline.device


def test_an_unknown_name_is_refused_with_the_platforms_names(wan, folder, monkeypatch):
    names = "Choose from: auto, broken, complete, .*layer, minimal, module, none"
    with pytest.raises(InputError, match=f"Did you mean 'layer'. {names}"):
        optimize(wan[0], offload="layers")
    monkeypatch.setattr(Checkpoint, "load", lambda *_, **__: pytest.fail("weights were loaded"))
    with pytest.raises(InputError, match=f"Unknown offload 'disk'. {names}"):
        Omni(folder, platform="acme", offload="disk")
    monkeypatch.setenv("OMNI_OFFLOAD", "disk")
    with pytest.raises(InputError, match=r"OMNI_OFFLOAD is wrong. Unknown offload 'disk'"):
        Omni(folder, platform="acme")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"components": ["dit"]}, "a choice of `components`"),
        ({"pin_memory": False}, "`pin_memory: false`"),
        ({"layer_options": {"dit": {"resident_layers": 1}}}, "`resident_layers`"),
        ({"layer_options": {"dit": {"weight_transfer": "allgather"}}}, "all-gather transfer"),
    ],
)
def test_an_option_that_it_would_ignore_is_refused(wan, options, words):
    with pytest.raises(InputError, match=f"'minimal' offload is refused: .* support {words}"):
        optimize(wan[0], offload={"mode": "minimal", **options})


@pytest.mark.parametrize("order", ["together", "offload first", "offload last"])
@pytest.mark.parametrize(("feature", "words"), [("lora", "LoRA"), ("cache", "a step cache")])
def test_a_feature_that_it_does_not_support_is_refused(acme, folder, lora, feature, words, order):
    pipeline = optimize(diffusers.DiffusionPipeline.from_pretrained(folder), platform="acme")
    offload, other = {"offload": "minimal"}, {feature: lora if feature == "lora" else CACHE}
    first, second = {
        "together": ({}, offload | other),
        "offload first": (offload, other),
        "offload last": (other, offload),
    }[order]
    optimize(pipeline, **first)
    with pytest.raises(InputError, match=f"'minimal' offload is refused: .* support {words}"):
        optimize(pipeline, **second)


def test_no_lora_is_fused_by_a_call_that_cannot_replace_the_strategy(acme, folder, lora):
    class Permanent(OffloadStrategy):
        abilities = frozenset({"lora"})

        def install(self, components, platform):
            pass

        def changing_weights(self, components, platform):
            return nullcontext()

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    optimize(pipeline, platform="acme", offload=Permanent())
    with pytest.raises(InputError, match="cannot be removed"):
        optimize(pipeline, offload="layer", lora=lora)
    assert "LoRA" not in explain(pipeline)


def test_a_stage_gives_it_real_weights_and_refuses_a_requests_lora(acme, folder, lora):
    settings = {"platform": "acme", "dtype": "bfloat16"}  # The loader defers this cast.
    with Omni(folder, **settings) as resident:
        expected = picture(resident)
    with Omni(folder, offload="minimal", **settings) as omni:
        assert np.array_equal(picture(omni), expected)
        with pytest.raises(InputError, match="'minimal' does not support LoRA"):
            picture(omni, lora=str(lora))
        assert np.array_equal(picture(omni), expected)
        assert omni._stage.effective()["offload"] == "minimal"


def test_any_strategy_may_ask_for_weights_whose_cast_is_deferred(folder):
    settings = {"platform": "acme", "dtype": "bfloat16"}
    with vendor(deferring=Deferring):
        with Omni(folder, **settings) as resident:
            expected = picture(resident)
        with Omni(folder, offload="deferring", **settings) as omni:
            assert strategy_of(omni._stage.pipeline.transformer).deferred > 0
            assert np.array_equal(picture(omni), expected)


def test_a_stage_switches_loras_under_it_beside_a_step_cache(acme, folder, lora):
    def pictures(offload):
        with Omni(folder, platform="acme", offload=offload, lora=lora, cache=CACHE) as omni:
            loras = [{}, {"lora": []}, {"lora": {"path": str(lora), "scale": 2}}, {}]
            return [picture(omni, **options).tobytes() for options in loras], explain(omni)

    (expected, _), (actual, report) = pictures("none"), pictures("complete")
    assert actual == expected
    assert len(set(actual)) == 3
    assert "transformer: complete offload, 4 requests" in report
    assert "first_block_cache" in report


@pytest.fixture(scope="module")
def large():
    """53 GiB of weights, on the meta device."""
    with torch.device("meta"):
        return {"transformer": diffusers.WanTransformer3DModel()}


def planner(parts, platform, gib, offload="auto", declared=None, parallel=None):
    declared = declared_strategies(None, {"_offload_strategies": declared})
    settings = resolve({"offload": offload})
    return Planner(None, parts, settings, platform, gib * GIB, declared=declared, parallel=parallel)


def plan(planner, side=256):
    return planner.for_request({"width": side, "height": side}, 1)


def test_auto_considers_a_strategy_only_if_it_estimates(large):
    with vendor(minimal=Minimal) as platform:
        assert plan(planner(large, platform, 20)).offload.mode == "layer"
    with vendor(minimal=Minimal, mine=Estimating) as platform:
        assert plan(planner(large, platform, 200)).offload.mode == "none"
        chosen = plan(planner(large, platform, 20))
        assert chosen.offload.mode == "mine"
        assert chosen.weight_peak == 1000 + parameter_bytes(large["transformer"].blocks[0])
        assert plan(planner(large, platform, 20, declared=["layer"])).offload.mode == "layer"
        on_ranks = planner(large, platform, 20, parallel=Parallel(ulysses=2))
        assert plan(on_ranks).offload.mode == "layer"


def test_a_strategy_without_an_estimate_is_not_refused_for_its_weights(large, acme):
    roomy, tight = (plan(planner(large, acme, gib, "minimal")) for gib in (200, 20))
    assert roomy.peak_bytes - tight.peak_bytes >= parameter_bytes(large["transformer"])
    assert roomy.weight_peak is tight.weight_peak is None
    assert "gives no estimate" in tight.describe_weights()


@pytest.mark.parametrize(("strategy", "later"), [(Estimating, "mine"), (Complete, "none")])
def test_a_strategy_that_cannot_be_removed_stays_in_later_plans(large, strategy, later):
    with vendor(mine=strategy) as platform:
        plans = planner(large, platform, 64)
        first = plan(plans, side=512)
        assert first.offload.mode == "mine"
        plans.note_installed(first.offload)
        assert plan(plans).offload.mode == later


@pytest.mark.parametrize(
    ("offload", "parallel", "words"),
    [
        ("minimal", Parallel(cfg=2), "several ranks"),
        ("complete", Parallel(pipeline=2), "pipeline parallelism"),
    ],
)
def test_ranks_that_it_does_not_support_are_refused(large, acme, offload, parallel, words):
    with pytest.raises(InputError, match=rf"{offload}' offload is refused: .* support {words}\."):
        planner(large, acme, 200, offload, parallel=parallel)
