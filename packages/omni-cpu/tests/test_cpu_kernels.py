"""Each instruction set's kernels against float64. `ci/sanitize` also runs these."""

from dataclasses import fields, is_dataclass, replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.dlpack import to_dlpack

from omni_core.api import Attention, Convolution, GroupNorm, KeyIntervals, OmniError, RmsNorm
from omni_core.kernels import reference
from omni_core.kernels.convolution import convolution_problem
from omni_core.kernels.limits import general_problem
from omni_core.kernels.platforms import open_platform, start_backend
from omni_cpu import BACKEND, _native
from omni_cpu.kernels.attention import attend
from omni_cpu.kernels.convolution import convolve
from support import error

every_isa = pytest.mark.parametrize("isa", _native.INSTRUCTION_SETS)
SAME = (1, 1, 1, 1)


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def in_float64(value):
    if is_dataclass(value):
        return replace(value, **{f.name: in_float64(getattr(value, f.name)) for f in fields(value)})
    return value.double() if torch.is_tensor(value) and value.is_floating_point() else value


def check_convolution(isa, call, limit=3e-5):
    assert error(convolve(isa, call), reference.convolution(in_float64(call))) < limit


@st.composite
def convolutions(draw):
    def maybe(make):
        return make() if draw(st.booleans()) else None

    def image(*shape):
        layout = draw(st.sampled_from(["plain", "channels last", "slice"]))
        if layout == "plain":
            return torch.randn(shape)
        spare = 3 * (layout == "slice")
        return torch.randn(shape[0], *shape[2:], shape[1] + spare)[..., spare:].movedim(-1, 1)

    torch.manual_seed(draw(st.integers(0, 999)))
    torch.set_num_threads(draw(st.integers(1, 3)))
    channels = st.sampled_from([1, 3, 8, 16, 20, 64, 70, 132])
    batch, ins, outs = draw(st.integers(1, 3)), draw(channels), draw(channels)
    size, video = draw(st.sampled_from([3, 3, 3, 1])), draw(st.booleans())
    padding = draw(st.just((size // 2,) * 4) | st.tuples(*[st.integers(0, size - 1)] * 4))
    height, width = (
        draw(st.integers(max(1, size - sum(p)), 19)) for p in (padding[2:], padding[:2])
    )
    frames, depth = ([draw(st.integers(1, n))] if video else [] for n in (6, 3))
    call = Convolution(
        input=image(batch, ins, *frames, height, width),
        weight=image(outs, ins, *depth, size, size),
        bias=maybe(lambda: torch.randn(outs)),
        stride=draw(st.sampled_from([1, 1, 2])),
        padding=padding,
        silu=draw(st.booleans()),
        upsample=draw(st.booleans()),
        sample_bias=maybe(lambda: torch.randn(draw(st.sampled_from([1, batch])), outs)),
        output_scale=draw(st.sampled_from([1.0, 0.5])),
    )
    affine = {name: maybe(lambda: torch.randn(ins)) for name in ("weight", "bias")}
    if video:
        call.norm = maybe(lambda: RmsNorm(epsilon=1e-6, **affine))
        call.history = maybe(lambda: image(batch, ins, draw(st.integers(1, 3)), height, width))
    elif height * width > 2:
        affine["weight"] = maybe(lambda: torch.randn(batch, ins))
        groups = draw(st.sampled_from([n for n in (1, 2, 4, ins) if ins % n == 0]))
        call.norm = maybe(lambda: GroupNorm(groups=groups, epsilon=1e-5, **affine))
    call.residual = maybe(lambda: image(batch, outs, *frames, *call.shape[4:6]))
    return call


@every_isa
@settings(max_examples=150)
@given(call=convolutions())
def test_any_convolution(isa, call):
    check_convolution(isa, call)


@every_isa
@pytest.mark.parametrize("side", [4, 8, 16, 61, 128])
@pytest.mark.parametrize("upsample", [False, True])
def test_each_scheme_and_many_blocks(isa, side, upsample):
    x, weight = torch.randn(1, 72, side, side), torch.randn(80, 72, 3, 3)
    check_convolution(isa, Convolution(input=x, weight=weight, padding=SAME, upsample=upsample))


@every_isa
def test_a_large_mean_does_not_swamp_the_variance(isa):
    x, weight = torch.randn(1, 16, 40, 40) + 300, torch.randn(8, 16, 3, 3)
    norm = GroupNorm(groups=4, epsilon=1e-6)
    check_convolution(isa, Convolution(input=x, weight=weight, padding=SAME, norm=norm), 1e-4)


@every_isa
def test_silu_at_its_extremes(isa):
    x = torch.tensor([-1e30, -200, -88, -20, -1e-8, 0, 1e-8, 20, 88, 200, 1e30, torch.nan])
    call = Convolution(input=x.view(1, 1, 1, -1), weight=torch.ones(1, 1, 1, 1), silu=True)
    expected = torch.nn.functional.silu(x)
    output = convolve(isa, call).flatten()
    torch.testing.assert_close(output, expected, rtol=3e-6, atol=1e-30, equal_nan=True)


def test_the_widest_input_stays_under_the_memory_cap():
    torch.set_num_threads(1)
    before = _native.scratch_bytes()
    x, weight = torch.randn(1, 4096, 5, 12, 12), torch.randn(4, 4096, 3, 3, 3)
    call = Convolution(input=x, weight=weight, padding=SAME)
    check_convolution(_native.INSTRUCTION_SETS[0], call, 1e-4)
    assert _native.scratch_bytes() - before <= _native.SCRATCH_CAP_BYTES
    assert _native.scratch_bytes() > 0


@pytest.mark.parametrize(
    ("weight", "changes", "reason"),
    [
        ((4, 64, 5, 5), {}, "the filter is 1x5x5"),
        ((4, 64, 3, 3), {"stride": 3}, "the stride is 3"),
        ((4, 64, 3, 3), {"padding": (3, 3, 3, 3)}, "the padding is"),
        ((1, 4100, 3, 3), {}, "4100 channels"),
        ((4, 3, 3, 3), {}, "torch is faster"),
    ],
)
def test_other_shapes_are_declined(weight, changes, reason):
    call = Convolution(input=torch.ones(1, weight[1], 6, 6), weight=torch.ones(weight), **changes)
    choice = open_platform("cpu").choose(
        convolution_problem(call, general_problem("convolution", call.input)), None
    )
    assert choice.is_reference
    assert reason in choice.route.refusals[0][1]


@every_isa
@settings(max_examples=60)
@given(data=st.data())
def test_any_intervals(isa, data):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    torch.set_num_threads(data.draw(st.integers(1, 3)))
    batch, key_heads, group = (data.draw(st.integers(1, 2)) for _ in range(3))
    queries, keys = (data.draw(st.integers(1, 300)) for _ in range(2))
    dim, value_dim = (data.draw(st.sampled_from([1, 7, 48, 64, 100, 384])) for _ in range(2))
    bounds = torch.randint(0, keys + 1, (2, batch, queries), dtype=torch.int32)
    if data.draw(st.booleans()):
        bounds = bounds.sort(2).values
    call = Attention(
        query=torch.randn(batch, queries, key_heads * group, dim),
        key=torch.randn(batch, key_heads, keys, dim).transpose(1, 2),
        value=torch.randn(batch, keys, key_heads, value_dim + 1)[..., 1:],
        scale=data.draw(st.sampled_from([1, 10])) * dim**-0.5,
        intervals=data.draw(st.sampled_from([None, KeyIntervals(*bounds)])),
    )
    assert error(attend(isa, call), reference.attention(in_float64(call))) < 2e-5


@pytest.mark.parametrize(
    ("keys", "dim", "value_dim", "offset", "scale"),
    [
        (1, 2, 2, 0, 1.0),
        (77, 40, 40, 0, 2.0),
        (301, 300, 106, 2, 0.05),
        (200, 64, 64, 1, 0.1),
        (50, 7, 8, 0, 0.1),
        (50, 8, 8, 0, -0.5),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_bfloat16_is_multiplied_in_pairs_if_it_can_be_and_else_widened(
    keys, dim, value_dim, offset, scale, masked, monkeypatch
):
    torch.manual_seed(0)
    monkeypatch.setattr(_native, "attend", Mock(wraps=_native.attend))
    start = torch.randint(0, keys, (2, 1), dtype=torch.int32) | 1
    steps = torch.arange(150, dtype=torch.int32)
    call = Attention(
        query=torch.randn(2, 150, 2, dim).bfloat16(),
        key=torch.randn(2, 1, keys, dim).bfloat16().transpose(1, 2),
        value=torch.randn(2, keys, 1, value_dim + offset).bfloat16()[..., offset:],
        scale=scale,
    )
    if masked:
        bounds = [(start + steps // slowness).clamp(max=keys) for slowness in (50, 1)]
        call = replace(call, intervals=KeyIntervals(*bounds))
    output = attend(_native.INSTRUCTION_SETS[0], call)
    assert output.dtype is torch.bfloat16
    torch.testing.assert_close(
        output.double(), reference.attention(in_float64(call)), rtol=0.01, atol=0.01
    )
    can_pair = _native.ATTENDS_BFLOAT16 and dim % 2 == offset % 2 == 0 and scale > 0
    assert _native.attend.call_args.args[-1] == can_pair


@every_isa
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_query_spoils_its_own_row_only(isa, dtype):
    query, key, value = torch.randn(3, 1, 20, 1, 8).to(dtype)
    query[0, 3] = torch.nan
    output = attend(isa, Attention(query=query, key=key, value=value, scale=1.0))
    assert output.isnan().all(-1).flatten().tolist() == [row == 3 for row in range(20)]


def pixels(*shape, **options):
    return torch.zeros(shape, **options).contiguous(memory_format=torch.channels_last)


def call_native(function, **arguments):
    capsules = {k: to_dlpack(v) if torch.is_tensor(v) else v for k, v in arguments.items()}
    function(**{"isa": "portable", "threads": 1} | capsules)


SHARED = pixels(1, 4, 6, 6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": pixels(1, 4, 6, 6, dtype=torch.float16)}, "input has the wrong element type"),
        ({"input": torch.zeros(1, 4, 6, 6)}, "adjacent channels"),
        ({"input": torch.zeros(4, 6)}, "number of dimensions"),
        ({"input": pixels(1, 4, 0, 6)}, "is empty"),
        ({"input": SHARED, "output": SHARED}, "overlaps the output"),
        ({"output": pixels(1, 4, 9, 6)}, "output is too large"),
        ({"output": pixels(1, 4, 6, 12)[..., ::2]}, "output must be dense"),
        ({"weight": torch.zeros(4, 5, 3, 3)}, "weight has a shape"),
        ({"weight": torch.zeros(4, 4, 2, 2)}, "1x1 or 3x3"),
        ({"weight": torch.zeros(1).expand(4, 4, 3, 3)}, "weight must be dense"),
        ({"bias": torch.zeros(3)}, "bias has a shape"),
        ({"sample_bias": torch.zeros(2, 4)}, "one row"),
        ({"residual": pixels(1, 4, 5, 6)}, "residual has a shape"),
        ({"norm": _native.Norm.group, "groups": 3}, "divide the channels"),
        ({"stride": 0}, "stride"),
        ({"pad_top": -1}, "padding"),
        ({"threads": 0}, "threads"),
        ({"isa": "mmx"}, "cannot run 'mmx'"),
    ],
)
def test_convolution_buffers_are_checked(changes, message):
    good = {"output": pixels(1, 4, 6, 6), "input": pixels(1, 4, 6, 6), "pad_top": 1, "pad_left": 1}
    with pytest.raises(ValueError, match=message):
        call_native(_native.convolve, **good | {"weight": torch.zeros(4, 4, 3, 3)} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"stop": torch.full((1, 4), 5, dtype=torch.int32)}, "stop is outside the keys"),
        ({"start": torch.full((1, 4), -1, dtype=torch.int32)}, "start is outside the keys"),
        ({"stop": torch.zeros(1, 4, dtype=torch.int64)}, "wrong element type"),
        ({"stop": None}, "come together"),
        ({"value": torch.zeros(1, 3, 2, 8)}, "value has a shape"),
        ({"key": torch.zeros(1, 4, 3, 8), "value": torch.zeros(1, 4, 3, 8)}, "must divide"),
        ({"query": torch.zeros(1, 4, 2, 16)[..., ::2]}, "adjacent last dimension"),
    ],
)
def test_attention_buffers_are_checked(changes, message):
    good = {name: torch.zeros(1, 4, 2, 8) for name in ("output", "query", "key", "value")}
    good |= dict.fromkeys(("start", "stop"), torch.zeros(1, 4, dtype=torch.int32))
    with pytest.raises(ValueError, match=message):
        call_native(_native.attend, **good | changes)


def test_the_instruction_set_can_be_chosen(monkeypatch):
    assert start_backend(BACKEND).architecture == _native.INSTRUCTION_SETS[0]
    monkeypatch.setenv("OMNI_CPU_ISA", "portable")
    assert start_backend(BACKEND).architecture == "portable"
    monkeypatch.setenv("OMNI_CPU_ISA", "mmx")
    with pytest.raises(OmniError, match="this processor runs"):
        start_backend(BACKEND)


def test_on_arm_the_kernels_are_checked_at_first_use(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert {kernel.proven for kernel in BACKEND.factory().kernels()} == {False}
