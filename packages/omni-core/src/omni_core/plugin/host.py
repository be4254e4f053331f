"""Defines the view of a machine that backends' probes read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Host:
    """A Host gives a probe a machine's files, variables and installed packages.

    It is this machine by default. Tests pass a folder of recorded files and their own mappings.
    """

    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    distributions: Mapping[str, str] | None = None
    """Versions by distribution name. None reads what is installed."""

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
