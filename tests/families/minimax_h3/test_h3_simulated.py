"""What VSA and the AdaLN offload cost on the simulated device, in memory, copies and waits."""

import gc

import pytest
import torch

from omni_core import Omni
from omni_core.families.minimax_h3 import seeded
from support import error
from support.h3 import PROMPT, SMALL, made

pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore")]

LAYERS, STEPS = 3, 2
PROJECTION_BYTES = 4 * 576 * (16 + 1)


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    base = seeded.save(tmp_path_factory.mktemp("h3"), layers=LAYERS, references=False)
    folder = tmp_path_factory.mktemp("student") / "model"
    return seeded.save_student(base, folder, dmd_denoising_steps=[999, 500])


def sound_of(omni):
    return torch.from_numpy(made(omni.generate(PROMPT, seed=1, **SMALL)[0])[1])


def waits_in(counts, file):
    return sum(count for cause, count in counts.waits.items() if file in str(cause))


def test_the_offload_frees_the_device_and_no_block_waits(simulated, student):
    settings = {"dtype": "float32", "graph_capture": False}
    with Omni(student, platform="cpu", **settings) as omni:
        on_cpu = sound_of(omni)
    used, uploaded = [], []
    for offloads in (False, True):
        with Omni(student, minimax_h3_adaln_offload=offloads, **settings) as omni:
            blocks = omni._stage.pipeline.transformer.transformer_blocks
            with simulated.counting() as first:
                computed = sound_of(omni)
            with simulated.counting() as second:
                assert torch.equal(sound_of(omni), computed)
            assert all(block.adaln_proj.linear.weight.is_cpu == offloads for block in blocks)
            used.append(used_after_collection(simulated))
            uploaded.append((first.uploaded_bytes, second.uploaded_bytes))
            del blocks
        used[-1] -= used_after_collection(simulated)
        assert error(computed, on_cpu) < 1e-4
        assert waits_in(second, "adaln.py") == STEPS
        assert waits_in(second, "weight.py") == waits_in(second, "vsa.py") == 0
        assert waits_in(second, "vsa_tiles.py") == 7  # Two to read the layout, five to send it.
    assert used[0] - used[1] == LAYERS * PROJECTION_BYTES
    assert uploaded[1][0] - uploaded[0][0] == STEPS * LAYERS * PROJECTION_BYTES
    assert uploaded[1][1] == uploaded[0][1]


def used_after_collection(simulated):
    gc.collect()
    return simulated.used
