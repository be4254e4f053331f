"""An optional library costs nothing until it is used."""

from support import python


def test_mooncake_is_imported_only_when_it_is_used():
    source = """
import sys
from omni_core import Omni
from omni_core.config.deploy.topology import installed_connectors

print("MooncakeTransferEngineConnector" in installed_connectors())
print([name for name in sys.modules if "mooncake" in name])
"""
    assert python(source).split() == ["True", "[]"]
