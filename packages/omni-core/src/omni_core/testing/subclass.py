"""The suite as a pytest base class. Importing it does not import pytest."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from omni_core.testing.subject import UnavailableError, open_subject


class BackendConformance:
    """Subclass it under a name that pytest collects, and set `backend`."""

    backend: ClassVar[str]
    stand_in: ClassVar[Path | None] = None
    """A Python file whose context manager `stand_in()` yields a platform to test in the device's
    place. Without one, an absent device fails every test."""
    optional_kernels: ClassVar[tuple[str, ...]] = ()
    """These are skipped where they are unavailable. Any other must load."""
    expected_failures: ClassVar[Mapping[str, str]] = {}
    """Reasons, by check name. Such a check fails if it passes."""

    def pytest_generate_tests(self, metafunc: Any) -> None:
        import pytest

        from omni_core.testing.suite import checks

        if "check" in metafunc.fixturenames:
            known = self.expected_failures
            cases = []
            for check in checks(self.backend):
                reason = known.get(check.name, "")
                mark = pytest.mark.xfail(check.name in known, reason=reason, strict=True)
                cases.append(pytest.param(check, id=check.name, marks=mark))
            metafunc.parametrize("check", cases)

    def test_conformance(self, check: Any, record_property: Any) -> None:
        import pytest

        with open_subject(self.backend, self.stand_in) as subject:
            try:
                check.run(subject)
            except UnavailableError as reason:
                if check.kernel not in self.optional_kernels:
                    raise
                pytest.skip(str(reason))
            record_property("kernel", check.kernel)
            record_property("evidence", "stand-in" if self.stand_in else "ran on hardware")
            record_property("architecture", subject.selector.architecture)
