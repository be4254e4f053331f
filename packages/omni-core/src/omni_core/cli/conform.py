"""`omni conform`."""

import json
import os
import sys
import traceback
from argparse import Namespace
from collections import Counter
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from omni_core.cli.generate import quiet_libraries
from omni_core.plugin import Host, InputError, OmniError
from omni_core.plugin.choice import choose, installed
from omni_core.plugin.discovery import Candidate, discover
from omni_core.plugin.errors import summarize


def run(arguments: Namespace) -> int:
    candidates = discover(Host())
    candidate = installed(candidates, arguments.backend)
    if arguments.platform not in (None, candidate.name):
        raise InputError("--platform names another backend. Leave it out.")
    os.environ["OMNI_PLATFORM"] = candidate.name
    stand_in = _stand_in(candidate, arguments)
    if stand_in is None:
        choose(candidates, Host(), candidate.name)
    if not arguments.debug:
        quiet_libraries()
    table = sys.stderr if arguments.json else sys.stdout
    with redirect_stdout(sys.stderr):  # Vendor libraries print.
        report = _conform(candidate, stand_in, table, arguments.debug)
    counts = Counter(check["status"] for check in report["checks"])
    summary = ", ".join(f"{counts[status]} {status}" for status in ("passed", "failed", "not run"))
    print(f"{candidate.name}: {summary}. Evidence: {report['evidence']}.", file=table)
    if arguments.json:
        print(json.dumps(report, indent=2))
    kernels = {check["status"] for check in report["checks"] if check["kernel"]}
    if kernels == {"not run"}:
        raise OmniError("None of its kernels could run, so none was checked. See their reasons.")
    return 1 if counts["failed"] else 0


def _conform(
    candidate: Candidate, stand_in: Path | None, table: Any, debug: bool
) -> dict[str, Any]:
    from omni_core.testing.subject import UnavailableError, open_subject

    results = []
    with open_subject(candidate.name, stand_in) as subject:
        from omni_core.testing.suite import checks  # After the stand-in, which may set variables.

        architecture = subject.selector.architecture
        where = "a STAND-IN, which is not hardware, for " if stand_in else ""
        print(f"{candidate.package} {candidate.version} on {where}{architecture}", file=table)
        for check in checks(candidate.name):
            try:
                status, detail = "passed", check.run(subject)
            except UnavailableError as reason:
                status, detail = "not run", str(reason)
            except Exception as error:
                status = "failed"
                detail = str(error) if type(error) is AssertionError else summarize(error)
                if debug:
                    traceback.print_exc()
            print(f"  {status:8}{check.name}: {detail}", file=table, flush=True)
            results.append(
                {"name": check.name, "kernel": check.kernel, "status": status, "detail": detail}
            )
    return {
        "backend": candidate.name,
        "evidence": "stand-in" if stand_in else "ran on hardware",
        "architecture": architecture,
        "versions": {name: Host().version(name) for name in (candidate.package, "torch")},
        "checks": results,
    }


def _stand_in(candidate: Candidate, arguments: Namespace) -> Path | None:
    """Stand-ins are not in wheels, so it looks where the backend was installed from."""
    if arguments.stand_in_file is not None:
        if not Path(arguments.stand_in_file).is_file():
            raise InputError(f"{arguments.stand_in_file!r} is not a file. Check its path.")
        return Path(arguments.stand_in_file)
    if not arguments.stand_in:
        return None
    origin = metadata.distribution(candidate.package).read_text("direct_url.json")
    url = urlparse(json.loads(origin or "{}").get("url", ""))
    path = Path(url2pathname(url.path), "tests", "stand_in.py")
    if url.scheme != "file" or not path.is_file():
        raise InputError(
            f"Found no tests/stand_in.py in the source of {candidate.package}. Install it from "
            "its folder, name the file with --stand-in-file, or test the device itself."
        )
    return path
