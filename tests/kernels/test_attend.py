"""The definition of attention, on every kernel and through automatic selection."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_core import attend
from omni_core.api import InputError
from support import error, oracle, python

every_kernel = pytest.mark.parametrize("kernel", [None, "cpu.attention", "reference"])


def keys_seen(queries, keys, **options):
    """With equal scores and one-hot values, the output shows which keys each query saw."""
    q, k = torch.zeros(1, queries, 1, keys), torch.zeros(1, keys, 1, keys)
    output = attend(q, k, torch.eye(keys)[None, :, None], **options)
    return [row.nonzero().flatten().tolist() for row in output[0, :, 0]]


@every_kernel
def test_a_span_sees_up_to_its_end(kernel):
    seen = keys_seen(5, 5, full_attn_spans=[[(1, 4)]], kernel=kernel)
    assert seen == [list(range(n)) for n in (1, 4, 4, 4, 5)]


@every_kernel
def test_causal_is_aligned_to_the_bottom_right(kernel):
    assert keys_seen(2, 4, causal=True, kernel=kernel) == [[0, 1, 2], [0, 1, 2, 3]]
    assert keys_seen(4, 2, causal=True, kernel=kernel) == [[], [], [0], [0, 1]]


def test_an_additive_mask_is_added():
    mask = torch.tensor([0, 0, -1e4, -1e4]).view(1, 1, 1, 4)
    assert keys_seen(1, 4, mask=mask) == [[0, 1]]
    assert keys_seen(1, 4, mask=torch.tensor([1.0, 1, 0, 0]).view(1, 1, 1, 4)) == [[0, 1, 2, 3]]


@every_kernel
def test_no_spans_is_causal_for_any_batch(kernel):
    q, k, v = torch.randn(3, 2, 20, 2, 8)
    output = attend(q, k, v, full_attn_spans=[[]], kernel=kernel)
    assert error(output, oracle.attention(q, k, v, causal=True)) < 1e-5


@every_kernel
@pytest.mark.parametrize(
    "mask", [None, torch.zeros(1, 1, 20, 30), torch.eye(20, 30).bool()[None, None]]
)
def test_spans_replace_a_mask_and_stay_on_the_kernel(kernel, mask):
    q, (k, v) = torch.randn(2, 20, 2, 8), torch.randn(2, 2, 30, 2, 8)
    spans = [[(5, 15), (20, 28)], []]
    output = attend(q, k, v, full_attn_spans=spans, mask=mask, kernel=kernel)
    assert error(output, oracle.attention(q, k, v, full_attn_spans=spans)) < 1e-5


@every_kernel
@pytest.mark.parametrize("spelling", ["key_padding", "mask"])
def test_padding_hides_nans_and_a_blind_row_is_zero(kernel, spelling):
    q, k, v = torch.randn(3, 2, 20, 2, 8)
    keep = torch.tensor([[True, False] * 10, [False] * 20])
    k[~keep], v[~keep] = torch.nan, torch.nan
    hide = {spelling: keep if spelling == "key_padding" else keep[:, None, None]}
    output = attend(q, k, v, kernel=kernel, **hide)
    assert error(output, oracle.attention(q, k, v, key_padding=keep)) < 1e-5
    assert not output[1].any()


@pytest.mark.parametrize("additive", [False, True])
def test_a_dense_mask_hides_nans_and_a_blind_row_is_zero(additive):
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool)
    mask[..., 1, :] = mask[..., 3] = False
    mask = mask.float().log() if additive else mask
    v[:, 3] = torch.nan
    output = attend(q, k, v, mask=mask)
    assert error(output, oracle.attention(q, k, v, mask=mask)) < 1e-5
    assert not output[:, 1].any()


@every_kernel
def test_one_query_that_is_a_view_into_a_fused_projection(kernel):
    q, k, v = torch.randn(1 + 2 * 3 * 384)[1:].view(2, 1, 1, 3 * 384).chunk(3, dim=-1)
    assert error(attend(q, k, v, kernel=kernel), v) < 1e-6


@every_kernel
def test_outputs_outlive_later_calls_and_inputs_are_untouched(kernel):
    inputs = torch.randn(3, 1, 32, 2, 8)
    before, keep = inputs.clone(), torch.rand(1, 32) > 0.5
    first = attend(*inputs, key_padding=keep, kernel=kernel)
    copy = first.clone()
    attend(*(inputs + 1), key_padding=keep, kernel=kernel)
    assert torch.equal(first, copy)
    assert torch.equal(inputs, before)


@st.composite
def calls(draw):
    batch, key_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    queries, keys = draw(st.integers(1, 150)), draw(st.integers(1, 210))
    dim, value_dim = (draw(st.sampled_from([1, 8, 40, 65])) for _ in range(2))
    torch.manual_seed(draw(st.integers(0, 999)))
    q = torch.randn(batch, key_heads * group, dim, queries).permute(0, 3, 1, 2)
    k = torch.randn(batch, key_heads, keys, dim).transpose(1, 2)
    v = torch.randn(batch, keys, key_heads, value_dim)
    options = {"causal": draw(st.booleans()), "scale": draw(st.sampled_from([None, 0.0, -0.3, 2]))}
    if draw(st.booleans()):
        cuts = [sorted(draw(st.lists(st.integers(0, keys), max_size=6))) for _ in range(batch)]
        options["full_attn_spans"] = [list(zip(c[::2], c[1::2], strict=False)) for c in cuts]
    if draw(st.booleans()):
        options["key_padding"] = torch.rand(batch, keys) < draw(st.sampled_from([0.1, 0.9]))
    shape = [draw(st.sampled_from([1, n])) for n in (batch, key_heads * group, queries, keys)]
    options["mask"] = draw(
        st.sampled_from([None, None, torch.rand(shape) < 0.7, torch.randn(shape)])
    )
    return (q, k, v), options


@settings(max_examples=150)
@given(calls())
def test_any_call_matches_the_definition(call):
    tensors, options = call
    expected = oracle.attention(*tensors, **options)
    dense = options["mask"] is not None and "full_attn_spans" not in options
    for kernel in [None, "reference"] + ["cpu.attention"] * (not dense):
        assert error(attend(*tensors, **options, kernel=kernel), expected) < 2e-5


def test_the_reference_joins_its_chunks_of_queries():
    q, k, v = torch.randn(3, 1, 2100, 1, 8)
    options = {"causal": True, "mask": torch.randn(1, 1, 2100, 2100)}
    assert error(attend(q, k, v, **options), oracle.attention(q, k, v, **options)) < 1e-5


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-2)])
def test_other_dtypes_keep_their_dtype(dtype, limit):
    q, k, v = torch.randn(3, 1, 40, 2, 16).to(dtype)
    mask = torch.randn(1, 1, 40, 40)
    output = attend(q, k, v, causal=True, mask=mask)
    assert output.dtype == dtype
    assert error(output, oracle.attention(q, k, v, causal=True, mask=mask)) < limit


def test_gradients_flow():
    with torch.enable_grad():
        inputs = torch.randn(3, 1, 20, 2, 8, requires_grad=True)
        ours, expected = (
            torch.autograd.grad(f(*inputs, full_attn_spans=[[(3, 9)]]).square().sum(), inputs)[0]
            for f in (attend, oracle.attention)
        )
    assert error(ours, expected) < 1e-5


@pytest.mark.parametrize("kernel", [None, "cpu.attention"])
def test_it_runs_inside_a_compiled_function(kernel):
    q, k, v = torch.randn(3, 1, 20, 2, 8)
    options = {"full_attn_spans": [[(3, 9)]], "key_padding": torch.arange(20)[None] > 1}
    compiled = torch.compile(
        lambda q: attend(q * 2, k, v, **options, kernel=kernel),
        backend="eager",
        fullgraph=not kernel,
    )
    assert error(compiled(q), oracle.attention(q * 2, k, v, **options)) < 1e-5


def test_no_keys_gives_zeros():
    output = attend(torch.ones(1, 3, 2, 8), torch.ones(1, 0, 2, 8), torch.ones(1, 0, 2, 4))
    assert torch.equal(output, torch.zeros(1, 3, 2, 4))


@pytest.mark.parametrize("kernel", ["cpu.attention", "reference"])
def test_memory_is_linear_at_32768_tokens(kernel):
    grown = python(f"""
import psutil, torch
from omni_core import attend
from omni_core.bench.worker import peak_memory
q = torch.randn(1, 32768, 1, 8)
attend(q[:, :99], q[:, :99], q[:, :99], causal=True)
before = psutil.Process().memory_info().rss
attend(q, q, q, full_attn_spans=[[(8192, 16384)]], kernel={kernel!r})
print(peak_memory() - before)
""")
    assert int(grown) < 32768**2 / 4  # A boolean square would take four times this.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.ones(4, 2, 8)}, r"`q` must be .* \[batch, sequence, heads, dim\]"),
        ({"k": torch.ones(1, 4, 2, 9)}, "do not match"),
        ({"q": torch.ones(1, 4, 3, 8)}, "3 query heads are not a multiple of 2"),
        ({"v": torch.ones(1, 4, 2, 8).double()}, "one dtype"),
        ({"full_attn_spans": [(1, 3)]}, "pairs for each sample"),
        ({"full_attn_spans": [[(1.5, 3)]]}, "integer"),
        ({"full_attn_spans": [[(0, 1)], []]}, "2 lists for a batch of 1"),
        ({"full_attn_spans": [[(2, 4), (0, 1)]]}, "sorted, disjoint"),
        ({"full_attn_spans": [[(0, 3), (2, 4)]]}, "sorted, disjoint"),
        ({"full_attn_spans": [[(2, 5)]]}, "within the 4 keys"),
        ({"key_padding": torch.ones(1, 4, dtype=torch.long)}, r"\.bool\(\)"),
        ({"mask": torch.ones(4, 4)}, "4-D"),
        ({"mask": torch.ones(1, 1, 4, 4, dtype=torch.long)}, "boolean"),
        ({"causal": "no"}, "True or False"),
        ({"scale": float("nan")}, "finite"),
        ({"kernel": "cpu.atention"}, "Did you mean 'cpu.attention'"),
        ({"kernel": "cpu.attention", "mask": torch.ones(1, 1, 4, 4)}, "refuses.*additive_mask"),
    ],
)
def test_bad_calls_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        attend(**dict.fromkeys("qkv", torch.ones(1, 4, 2, 8)) | changes)
