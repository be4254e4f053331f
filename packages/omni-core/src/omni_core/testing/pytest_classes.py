"""The suite as base classes for pytest. Importing them does not import pytest."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from omni_core.config.settings import requested_platform
from omni_core.kernels.platforms import open_platform
from omni_core.testing.subject import (
    DEFAULT_TIMEOUT,
    Check,
    NotExercisedError,
    UnavailableError,
    open_subject,
)


class _Conformance:
    models: ClassVar[Sequence[str]] = ()
    """More models to check the stages on, each a folder or a Hugging Face id."""
    expected_failures: ClassVar[Mapping[str, str]] = {}
    """The checks that are known to fail, each with its reason. One that passes fails its test."""
    timeout: ClassVar[float] = DEFAULT_TIMEOUT
    """How many seconds a stage may take to load, and then to return from each call."""

    def _checks(self) -> list[Check]:
        raise NotImplementedError

    def pytest_generate_tests(self, metafunc: Any) -> None:
        """Makes a test of each check."""
        import pytest

        if "check" not in metafunc.fixturenames:
            return
        tests = []
        for check in self._checks():
            marks = []
            if check.name in self.expected_failures:
                reason = self.expected_failures[check.name]
                marks.append(pytest.mark.xfail(reason=reason, strict=True))
            tests.append(pytest.param(check, id=check.name, marks=marks))
        metafunc.parametrize("check", tests)


class BackendConformance(_Conformance):
    """Checks a backend. Subclass it under a name that pytest collects, and set `backend`."""

    backend: ClassVar[str]
    stand_in: ClassVar[Path | None] = None
    """A Python file whose context manager `stand_in()` yields a platform to test in the device's
    place. One on the simulated device takes over the process, so run the tests on hardware in
    another. Without a stand-in, an absent device fails every test."""
    optional_kernels: ClassVar[tuple[str, ...]] = ()
    """These are skipped where they are unavailable. Any other kernel must load."""

    def _checks(self) -> list[Check]:
        from omni_core.testing.suite import checks

        return checks(self.backend, self.models)

    def test_conformance(self, check: Check, record_property: Any) -> None:
        """Runs one check. For the lane's report, it records which kernel passed, and on what."""
        import pytest

        with open_subject(self.backend, self.stand_in, self.timeout) as subject:
            try:
                check.run(subject)
            except NotExercisedError as reason:
                pytest.skip(f"not exercised: {reason}")
            except UnavailableError as reason:
                if check.kernel not in self.optional_kernels:
                    raise
                pytest.skip(str(reason))
            record_property("kernel", check.kernel)
            record_property("evidence", subject.evidence)
            record_property("architecture", subject.selector.architecture)


class FamilyConformance(_Conformance):
    """Checks a model family. Subclass it under a name that pytest collects, and set `family`."""

    family: ClassVar[str]

    def _checks(self) -> list[Check]:
        from omni_core.testing.suite import family_checks

        return family_checks(self.family, self.models)

    def test_conformance(self, check: Check) -> None:
        """Runs one check, on the backend that omni would choose here."""
        import pytest

        backend = open_platform(requested_platform(None)).backend.name
        with open_subject(backend, None, self.timeout) as subject:
            try:
                check.run(subject)
            except NotExercisedError as reason:
                pytest.skip(f"not exercised: {reason}")
