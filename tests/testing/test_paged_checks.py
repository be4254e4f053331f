"""Conformance, and the check on first use, must catch a wrong kernel for paged attention."""

from dataclasses import replace

import pytest
import torch

from omni_core.api import CacheLayout, Kernel, Limits
from omni_core.kernels.reference_decoding import attend_each, paged_attention, write_cache
from omni_core.testing import kernels
from omni_core.testing.paged_steps import PagedChunk, exact_attention, paged_call
from omni_core.testing.subject import Subject
from support import error
from support.planted import planted

LAYOUT = CacheLayout(32, tokens_first=True)


def kernel(function, proven=True, **limits):
    limits = Limits(
        dtypes={torch.float32}, features={"window", "softcap"}, cache_layout=LAYOUT, **limits
    )
    return Kernel(
        name="paged",
        operator="paged_attention",
        load=lambda: function,
        limits=limits,
        proven=proven,
    )


def check(function, **limits):
    with planted(kernel(function, **limits)) as selector:
        return kernels.check("paged_attention", "paged", Subject(selector.backend, selector))


def with_lengths(call, lengths):
    write_cache(call, call.key, call.value)
    return attend_each(replace(call, batch=replace(call.by_sequence(), lengths=lengths)))


def trusts_the_host(call):
    return with_lengths(call, torch.tensor(call.by_sequence().host_lengths))


def drops_late_keys(call):
    return with_lengths(call, call.by_sequence().lengths.clamp(max=1024))


def keeps_no_values(call):
    return paged_attention(replace(call, value_cache=call.value_cache.clone()))


def spoils_a_spare_block(call):
    output = paged_attention(call)
    call.key_cache.nan_to_num_()
    return output


def attends_before_all_is_written(call):
    outputs = []
    for sequence in call.sequences.unique_consecutive().flip(0):
        names = ("input", "key", "value", "sequences", "positions")
        parts = {name: getattr(call, name)[call.sequences == sequence] for name in names}
        outputs.insert(0, paged_attention(replace(call, **parts, batch=None)))
    return torch.cat(outputs)


def test_a_right_kernel_passes_in_its_own_layout():
    def right(call):
        assert (call.layout, call.key_cache.shape[1]) == (LAYOUT, 32)
        return paged_attention(call)

    assert check(right) == "15 cases"
    assert check(trusts_the_host, capturable=False) == "15 cases"


@pytest.mark.parametrize(
    ("wrong", "caught_by"),
    [
        (trusts_the_host, "replayed decode"),
        (drops_late_keys, "long decode"),
        (keeps_no_values, "decode.* slots of the value cache"),
        (spoils_a_spare_block, "decode.* slots of the key cache"),
        (attends_before_all_is_written, "shared blocks"),
        (lambda call: paged_attention(replace(call, window=None)), ".*window"),
        (lambda call: paged_attention(replace(call, softcap=None)), ".*softcap"),
    ],
)
def test_a_planted_fault_is_caught(wrong, caught_by):
    with pytest.raises(AssertionError, match=f"^{caught_by}"):
        check(wrong)


@pytest.mark.parametrize(("function", "retired"), [(paged_attention, []), (attend_each, ["paged"])])
def test_a_kernel_that_writes_no_cache_fails_its_first_use(function, retired):
    call = paged_call([PagedChunk(0, 5)], LAYOUT, (2, 1, 8), torch.float32)
    expected, *caches = exact_attention(call)
    with planted(kernel(function, proven=False)) as selector:
        assert error(selector.apply(call), expected) < 1e-5
    assert list(selector.retired()) == retired
    written = [call.key_cache.double(), call.value_cache.double()]
    torch.testing.assert_close(written, caches, equal_nan=True)
