"""Spans and padding, on a kernel that knows only full and causal attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_core.api import InputError
from omni_core.kernels.attention import AttentionRequest
from support import error, oracle, stand_ins
from support.planted import attention_kernel, planted


def run(q, k, v, packed, **options):
    launches = []

    def simple(call):
        assert call.intervals is None
        launches.append(call)

        def one(*tensors):
            return stand_ins.attention(*tensors, call.scale, call.causal)

        if call.packing is None:
            return one(call.query, call.key, call.value)
        offsets = call.packing.query_offsets.tolist(), call.packing.key_offsets.tolist()
        return stand_ins.by_sequence(one, call.query[0], call.key[0], call.value[0], *offsets)[None]

    limits = {"features": {"intervals", "bool_mask"}, "segments": True, "views": True}
    with planted(attention_kernel(simple, **limits, packed=packed)) as on:
        return AttentionRequest(q, k, v, **options).run(on, "planted")[0], launches


@given(st.data(), st.integers(1, 3), st.integers(1, 12), st.integers(1, 12), st.booleans())
def test_any_call_is_cut_correctly(data, batch, queries, keys, packed):
    q, (k, v) = torch.randn(batch, queries, 1, 4), torch.randn(2, batch, keys, 1, 4)
    ends = st.lists(st.integers(0, keys), max_size=6).map(sorted)
    sample_spans = ends.map(lambda ends: list(zip(ends[::2], ends[1::2], strict=False)))
    spans = data.draw(st.none() | st.lists(sample_spans, min_size=batch, max_size=batch))
    flags = st.lists(st.booleans(), min_size=batch * keys, max_size=batch * keys)
    keep = data.draw(st.none() | flags.map(lambda flags: torch.tensor(flags).view(batch, keys)))
    causal = data.draw(st.booleans())
    output, _ = run(q, k, v, packed, causal=causal, spans=spans, padding=keep)
    assert error(output, oracle.attention(q, k, v, causal, spans, keep)) < 1e-5


@pytest.mark.parametrize(
    ("options", "packed", "expected"),
    [
        ({"causal": True}, False, 1),
        ({"spans": [[(4, 9)]] * 4}, False, 3),
        ({"spans": [[(n, 9)] for n in range(2, 6)]}, True, 3),
        ({"padding": torch.arange(16) < torch.tensor([[3], [9], [16], [5]])}, True, 1),
        ({"padding": torch.arange(16) < torch.tensor([[3], [9], [16], [5]])}, False, 4),
    ],
)
def test_samples_share_launches(options, packed, expected):
    assert len(run(*torch.randn(3, 4, 16, 1, 4), packed, **options)[1]) == expected


def test_a_large_batch_is_packed_in_parts():
    keep = torch.arange(3) <= torch.arange(600)[:, None] % 3
    _, launches = run(*torch.randn(3, 600, 3, 1, 4), True, padding=keep)
    assert [len(call.packing.query_ends) for call in launches] == [512, 88]


def test_a_mask_with_causal_is_refused():
    with pytest.raises(InputError, match="not both"):
        run(*torch.randn(3, 1, 4, 1, 4), True, causal=True, mask=torch.ones(1, 1, 4, 4).bool())


def test_padding_on_the_right_copies_no_key():
    q, k, v = torch.randn(3, 1, 16, 1, 4)
    _, (launch,) = run(q, k, v, False, padding=torch.arange(16)[None] < 9)
    assert (launch.key.data_ptr(), launch.key.shape[1]) == (k.data_ptr(), 9)
