"""The simulated device keeps the rules of a GPU."""

import copy

import pytest
import torch

from omni_core.api import Captured
from omni_core.internals.torch_tensors import is_unwritten, mark_unwritten
from omni_core.testing.simulated import as_kernel
from omni_core.testing.subject import open_subject
from omni_core.testing.suite import checks

pytestmark = pytest.mark.simulated


@pytest.fixture
def x(simulated):
    return torch.arange(6.0).to(simulated.device)


def test_operators_give_the_results_of_the_cpu(simulated):
    layers = [torch.nn.Conv1d(4, 4, 3), torch.nn.GELU(), torch.nn.RMSNorm(6), torch.nn.Linear(6, 2)]
    model, inputs = torch.nn.Sequential(*layers), torch.randn(2, 4, 8)
    expected = model(inputs)
    moved, inputs = copy.deepcopy(model.to(simulated.device)), inputs.to(simulated.device)
    with simulated.counting() as counts:
        output = moved(inputs)
    assert output.device == simulated.device
    assert counts.launches == {"convolution": 1, "gelu": 1, "_fused_rms_norm": 1, "addmm": 1}
    assert not counts.waits
    torch.testing.assert_close(output.cpu(), expected)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(6),
        lambda x: torch.cat([x, torch.ones(1)]),
        lambda x: torch.ones(6)[x.long()],
        lambda x: torch.tensor(1.0).add_(x[0]),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: as_kernel(torch.add)(x, torch.tensor(1.0)),
    ],
)
def test_devices_do_not_mix(x, mix):
    with pytest.raises(RuntimeError, match=r"same device|to the host|generator"):
        mix(x)


WAITS = {
    "item": (lambda x: x[0].item(), 1),
    "bool": (lambda x: bool(x[0]), 1),
    "tolist": (lambda x: x.tolist(), 1),
    "nonzero": (lambda x: x.nonzero(), 1),
    "mask": (lambda x: x[x > 2], 1),
    "index list": (lambda x: x[[0, 2]], 1),
    "new tensor": (lambda x: x.new_tensor([1.0]), 1),
    "pageable": (lambda x: x.copy_(torch.ones(6), non_blocking=True), 1),
    "pinned and blocking": (lambda x: x.copy_(torch.ones(6).pin_memory()), 1),
    "repeats": (lambda x: x.repeat_interleave(x.long()), 1),
    "number by index": (lambda x: x.__setitem__(x.long(), 1.0), 1),
    "number by mask": (lambda x: x.__setitem__(x > 2, 1.0), 0),
    "number by slice": (lambda x: x.__setitem__(slice(2), 1.0), 0),
    "tensor by index": (lambda x: x.__setitem__(x.long(), x + 1), 0),
    "sized repeats": (lambda x: x.repeat_interleave(x.long(), output_size=15), 0),
    "device index": (lambda x: x[x.long()], 0),
    "host scalar": (lambda x: x * torch.tensor(2.0), 0),
    "pinned view": (lambda x: x.copy_(torch.ones(9).pin_memory()[3:], non_blocking=True), 0),
}


@pytest.mark.parametrize("name", WAITS)
def test_the_host_waits_where_it_would_for_a_gpu(simulated, x, name):
    action, expected = WAITS[name]
    with simulated.counting() as counts:
        action(x)
    assert counts.waits.total() == expected
    assert all("test_device_simulated.py:" in line for line in counts.waits)


def test_a_download_to_pinned_memory_arrives_when_the_host_waits(simulated, x):
    platform = simulated.platform
    first, second = platform.pin(torch.zeros(2, 6))
    with simulated.counting() as counts:
        first.copy_(x, non_blocking=True)
        event = platform.event()
        second.copy_(x.add_(1), non_blocking=True)
        assert not counts.waits
        assert not first.any()
        event.synchronize()
        assert (first.sum(), second.sum()) == (15, 0)
        platform.synchronize()
        assert second.sum() == 21
        platform.upload(first)
    assert counts.waits.total() == 2
    assert (counts.downloads, counts.downloaded_bytes) == (2, 48)
    assert (counts.uploads, counts.uploaded_bytes) == (1, 24)


def test_the_source_of_an_upload_must_not_change_until_the_host_has_waited(simulated, x):
    staged = simulated.platform.pin(torch.zeros(6))
    x.copy_(staged, non_blocking=True)
    simulated.platform.event().synchronize()
    x.copy_(staged.fill_(1), non_blocking=True)
    simulated.platform.event().wait()  # Only a stream waits for this.
    staged.numpy()[0] = 2
    with pytest.raises(RuntimeError, match="wrote to pinned memory while"):
        x.tolist()


def test_memory_has_a_capacity_and_a_peak(simulated):
    before = simulated.used
    simulated.capacity = before + 1000
    with simulated.counting() as counts:
        kept = (torch.ones(100, device=simulated.device) + 1)[:1]
    assert (counts.peak - before, simulated.used - before) == (800, 400)
    assert simulated.platform.memory() == (600, before + 1000)
    with pytest.raises(torch.OutOfMemoryError):
        kept.new_empty(151)
    del kept
    assert simulated.used == before


def test_a_write_is_seen_as_on_other_devices(x):
    mark_unwritten(x)
    x + 1
    assert is_unwritten(x)
    x.data.add_(1)
    assert not is_unwritten(x)


def test_hollow_products_keep_their_shapes_and_counts(simulated):
    weight = torch.ones(8, 8, device=simulated.device)
    with simulated.hollow(), simulated.counting() as counts:
        output = weight[:2] @ weight
    assert (output.shape, counts.launches) == ((2, 8), {"mm": 1})
    assert output.max() < 1 < (weight @ weight).min()


def test_a_capture_has_no_effect_until_it_is_replayed(simulated, x):
    total = torch.zeros_like(x)
    accumulate = as_kernel(lambda target, values: target.add_(values), "accumulate")
    replay, output = simulated.platform.capture(lambda: accumulate(total.add_(x), x) * 2)
    assert output.isnan().all()
    assert not total.any()
    with simulated.counting() as counts:
        replay()
        replay()
    assert counts.launches == {"graph": 2}
    assert counts.replayed == {"add_": 2, "accumulate": 2, "mul": 2}
    assert torch.equal(output, 8 * x)


def test_a_replay_reads_tensors_anew_but_keeps_the_host_values_of_its_capture(simulated, x):
    numbers, scalar = [2.0], torch.tensor(1.0)
    staged, offset = simulated.platform.pin(torch.zeros(6)), torch.zeros_like(x)

    def work():
        return x * numbers[0] + scalar + offset.copy_(staged, non_blocking=True)

    replay, output = simulated.platform.capture(work)
    numbers[0] = 50.0
    for tensor in (scalar, staged, x):
        tensor.fill_(10)
    replay()
    assert output.tolist() == [31.0] * 6


def test_a_capture_does_not_need_valid_indices(simulated, x):
    index = torch.full((2,), 99, device=simulated.device)
    replay, output = simulated.platform.capture(lambda: x[index])
    index.fill_(3)
    replay()
    assert output.tolist() == [3, 3]


@pytest.mark.parametrize("name", [name for name, (_, waits) in WAITS.items() if waits])
def test_a_capture_refuses_a_wait(simulated, x, name):
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        simulated.platform.capture(lambda: WAITS[name][0](x))


def test_a_graph_holds_its_own_memory_but_not_its_inputs(simulated):
    inputs = [torch.ones(100, device=simulated.device)]
    before = simulated.used
    replay, _ = simulated.platform.capture(lambda: (inputs[0] + 1).sum())
    assert simulated.used - before == 404
    inputs.clear()
    with pytest.raises(RuntimeError, match="had been freed"):
        replay()


def test_captured_replays_on_it(simulated, x):
    function = Captured(lambda x: (x * 2).softmax(0), simulated.platform)
    outputs = [function(x * scale) for scale in range(4)]
    assert (function.failure, function.replays) == (None, 2)
    torch.testing.assert_close(outputs[3].cpu(), (x.cpu() * 6).softmax(0))


def test_there_is_a_backend_with_only_the_reference(simulated):
    assert simulated.selector.ranking("rope")[0].name == "simulated.rope"
    with simulated.reference_only():
        assert [kernel.name for kernel in simulated.selector.ranking("rope")] == ["reference"]


def test_its_own_kernels_are_declared_well_and_right(simulated):
    wanted = ("contract/declarations", "paged_attention/", "experts/")
    with open_subject("simulated", None) as subject:
        passed = [
            check.run(subject) for check in checks("simulated") if check.name.startswith(wanted)
        ]
    assert (len(passed), subject.evidence) == (3, "simulated")
