"""Mooncake listens on every interface, so its tests run where loopback is the only one."""

import sys
from pathlib import Path

from support import python, run

CASES = Path(__file__).parent / "isolated/mooncake_cases.py"
LOOPBACK = Path(__file__).parents[1] / "ci/loopback"


def test_the_real_engine_in_a_network_namespace():
    done = run([str(LOOPBACK), sys.executable, "-m", "pytest", "-q", str(CASES)], None, {})
    assert done.returncode == 0, done.stdout + done.stderr


def test_mooncake_is_imported_only_when_it_is_used():
    source = """
import sys
from omni_core import Omni
from omni_core.config.deploy.topology import installed_connectors

print("MooncakeTransferEngineConnector" in installed_connectors())
print([name for name in sys.modules if "mooncake" in name])
"""
    assert python(source).split() == ["True", "[]"]
