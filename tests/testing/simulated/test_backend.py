"""No user gets the simulated device without asking for it."""

from support import omni, python


def test_importing_it_changes_nothing():
    source = "import torch, omni_core.testing.simulated\nprint(hasattr(torch, 'sim'))"
    assert python(source) == "False\n"


def test_it_is_not_an_installed_backend():
    done = omni("conform", "simulated")
    assert done.returncode == 2
    assert "Unknown platform" in done.stderr


def test_it_names_the_custom_device_that_is_in_its_way():
    source = """
import torch
from omni_core.api import OmniError
from omni_core.testing.simulated import SimulatedDevice

torch.utils.rename_privateuse1_backend("toy")
try:
    SimulatedDevice()
except OmniError as error:
    print(error)
"""
    assert "'toy' has taken" in python(source)
