"""Times Pi0.5 on omni beside transformers, on seeded weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from omni_core.api import Cores
from omni_core.bench.family_suite import FamilyCase, family_suite, first_stage
from omni_core.families.pi05.seeded import STATE, TASK, in_robot_units, load_stock, save_pi05, views


def _load_stock(folder: Path) -> Callable[[], Any]:
    act = load_stock(folder)
    return lambda: in_robot_units(act(views(), TASK, STATE, 0))


CASES = (
    FamilyCase(
        title="Pi0.5, 6 layers of 768: 50 actions from two cameras, in 10 steps",
        library="transformers",
        save=partial(save_pi05, width=768, layers=6, side=224),
        load_stock=_load_stock,
        ask_omni=lambda omni: omni.generate(TASK, input=views(), state=STATE, seed=0)[0].actions,
        stock_calls=lambda omni: [(first_stage(omni).components["model"], "sample_actions")],
        omni_blocks=lambda omni: [(Cores, "aside")],  # The stage reports each step in one.
    ),
)
SUITE = family_suite(f"{__name__}:CASES")
