"""Defines the view of a machine that backends' probes read."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Host:
    """A Host gives a probe a machine's files, variables and installed packages.

    It is this machine by default. Tests pass a folder of recorded files and their own mappings.
    """

    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    distributions: Mapping[str, str] | None = None
    """Versions by distribution name. None reads what is installed. With these, the installed
    packages' files are read from site-packages/ under the root."""

    def glob(self, pattern: str) -> list[str]:
        """Returns the absolute paths that match an absolute pattern."""
        matches = self.root.glob(pattern.lstrip("/"))
        return sorted(f"/{path.relative_to(self.root).as_posix()}" for path in matches)

    def read(self, path: str) -> str:
        """Returns a file's text, which is empty if it is missing or unreadable."""
        try:
            return (self.root / path.lstrip("/")).read_text(errors="replace").strip()
        except OSError:
            return ""

    def version(self, distribution: str) -> str | None:
        """Returns an installed distribution's version, without importing it."""
        if self.distributions is not None:
            return self.distributions.get(distribution)
        try:
            return metadata.version(distribution)
        except metadata.PackageNotFoundError:
            return None

    def torch_has(self, runtime: str) -> bool | None:
        """Returns whether `torch.version` names a runtime, or None if that cannot be read.

        It does not import torch. A version does not tell the build, since the one on the default
        package index has no suffix, and a vendor's container may have a commit there.
        """
        if self.version("torch") is None:
            return False
        line = re.search(rf"^{runtime}\b[^=\n]*= *(\S+)", self._torch_version_file(), re.MULTILINE)
        return None if line is None else line[1] != "None"

    def _torch_version_file(self) -> str:
        if self.distributions is not None:
            return self.read("/site-packages/torch/version.py")
        spec = find_spec("torch")
        if spec is None or spec.origin is None:
            return ""
        return Host().read(str(Path(spec.origin).absolute().with_name("version.py")))
