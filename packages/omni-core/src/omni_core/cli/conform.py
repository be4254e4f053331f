"""`omni conform` runs the conformance suite on a backend or a model family."""

import faulthandler
import json
import os
import sys
import traceback
from argparse import Namespace
from collections import Counter
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO
from urllib.parse import urlparse
from urllib.request import url2pathname

from omni_core.cli.generate import quiet_libraries
from omni_core.config.settings import requested_platform
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import Candidate, discover

if TYPE_CHECKING:
    from omni_core.testing.subject import Check, Subject

_STATUSES = ("passed", "failed", "not run", "not exercised")
_MAX_TIMEOUT = 86_400
_PLACEMENT_IS_UNCHECKED = (
    "Its tensors are the host's, so a tensor on the wrong device goes unnoticed. To check that, "
    "have it yield omni_core.testing.simulated.on_simulated_device(...)."
)


def run(arguments: Namespace) -> int:
    """Prints a line for each check and then a summary. Returns 1 if any check failed."""
    if not 0 < arguments.timeout <= _MAX_TIMEOUT:
        raise InputError(
            f"--timeout must be over 0 and up to {_MAX_TIMEOUT}, not {arguments.timeout}."
        )
    candidates = discover(Host())
    backend = _backend(candidates, arguments)
    os.environ["OMNI_PLATFORM"] = backend.name
    stand_in = _stand_in(backend, arguments)
    if stand_in is None:
        choose(candidates, Host(), backend.name)  # It raises if the device is absent.
    if not arguments.debug:
        quiet_libraries()
    table = sys.stderr if arguments.json else sys.stdout
    with redirect_stdout(sys.stderr):  # Vendor libraries print.
        report = _conform(backend, stand_in, arguments, table)

    counts = Counter(check["status"] for check in report["checks"])
    summary = ", ".join(f"{counts[status]} {status}" for status in _STATUSES)
    name = arguments.family or backend.name
    print(f"{name}: {summary}. Evidence: {report['evidence']}.", file=table)
    if arguments.json:
        print(json.dumps(report, indent=2))
    kernel_statuses = {check["status"] for check in report["checks"] if check["kernel"]}
    if kernel_statuses == {"not run"}:
        raise OmniError("None of its kernels could run, so none was checked. See their reasons.")
    return 1 if counts["failed"] else 0


def _backend(candidates: list[Candidate], arguments: Namespace) -> Candidate:
    """Returns the backend to check, or the one on which to check a family."""
    if (arguments.backend is None) == (arguments.family is None):
        raise InputError(
            "Name either a backend, or a family with --family. To check a family on one backend, "
            "give --family NAME --platform BACKEND."
        )
    if arguments.family is not None:
        name = requested_platform(arguments.platform)
        return choose(candidates, Host(), None) if name is None else installed(candidates, name)
    backend = installed(candidates, arguments.backend)
    if arguments.platform not in (None, backend.name):
        raise InputError("--platform names another backend. Leave it out.")
    return backend


def _conform(
    backend: Candidate, stand_in: Path | None, arguments: Namespace, table: TextIO
) -> dict[str, Any]:
    """Runs the checks, prints a line to `table` as each one ends, and returns the report."""
    from omni_core.testing.subject import ON_HOST_TENSORS, SIMULATED, open_subject

    with open_subject(backend.name, stand_in, arguments.timeout) as subject:
        # These are imported after the stand-in has started, since it may set variables.
        from omni_core.testing.family import family_named
        from omni_core.testing.suite import checks, family_checks

        architecture = subject.selector.architecture
        where = architecture
        if subject.evidence == SIMULATED:
            where = f"a SIMULATED device, which is not hardware, for {architecture}"
        elif subject.evidence == ON_HOST_TENSORS:
            where = f"a STAND-IN, which is not hardware, for {architecture}"
        heading = f"{backend.package} {backend.version} on {where}"
        packages = [backend.package, "torch"]
        if arguments.family is None:
            suite = checks(backend.name, arguments.model)
        else:
            suite = family_checks(arguments.family, arguments.model)
            packages.insert(0, family_named(arguments.family).package)
            heading = f"The family {arguments.family} of {packages[0]}, with {heading}"
        print(heading, file=table)
        if subject.evidence == ON_HOST_TENSORS and subject.record.device_type != "cpu":
            print(_PLACEMENT_IS_UNCHECKED, file=table)

        results = []
        for check in suite:
            status, detail = _run_check(check, subject, arguments.debug)
            print(f"  {status:15}{check.name}: {detail}", file=table, flush=True)
            results.append(
                {"name": check.name, "kernel": check.kernel, "status": status, "detail": detail}
            )
    return {
        "backend": backend.name,
        "family": arguments.family,
        "evidence": subject.evidence,
        "architecture": architecture,
        "versions": {package: Host().version(package) for package in packages},
        "checks": results,
    }


def _run_check(check: "Check", subject: "Subject", debug: bool) -> tuple[str, str]:
    """Returns the check's status, and what it covered or why it did not pass."""
    from omni_core.testing.deadline import has_stuck_call
    from omni_core.testing.subject import NotExercisedError, UnavailableError, complaint_of

    try:
        return "passed", check.run(subject)
    except UnavailableError as reason:
        return "not run", str(reason)
    except NotExercisedError as reason:
        return "not exercised", str(reason)
    except Exception as error:
        if debug:
            traceback.print_exc()
            if has_stuck_call():
                faulthandler.dump_traceback()
        return "failed", complaint_of(error)


def _stand_in(backend: Candidate, arguments: Namespace) -> Path | None:
    """Returns the stand-in's file, if one was asked for.

    Stand-ins are not in wheels, so this looks in the folder that the backend was installed from.
    """
    if arguments.stand_in_file is not None:
        if not Path(arguments.stand_in_file).is_file():
            raise InputError(f"{arguments.stand_in_file!r} is not a file. Check its path.")
        return Path(arguments.stand_in_file)
    if not arguments.stand_in:
        return None
    origin = metadata.distribution(backend.package).read_text("direct_url.json")
    url = urlparse(json.loads(origin or "{}").get("url", ""))
    path = Path(url2pathname(url.path), "tests", "stand_in.py")
    if url.scheme != "file" or not path.is_file():
        raise InputError(
            f"Found no tests/stand_in.py in the source of {backend.package}. Install it from "
            "its folder, name the file with --stand-in-file, or test the device itself."
        )
    return path
