"""Runs a program's jobs in the clients' environment, and reports what each returned or raised.

A client takes seconds to import, so one process does all of its jobs.
"""

import asyncio
import inspect
import json
import logging
import sys
import traceback
from pathlib import Path

GIVEN = json.loads(Path(sys.argv[1]).read_text())
"""The servers' addresses, the input files, and the scripts for the stand-in model."""
PATIENCE = 180
"""It only ends a job that has failed."""


class LoggedErrors(logging.Handler):
    """Clients log many a refusal and carry on, so a logged error fails its job too."""

    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


def run_jobs(*jobs):
    logging.basicConfig(level=logging.WARNING)
    logging.getLogger().addHandler(logged := LoggedErrors())

    async def run(job):
        logged.messages.clear()
        try:
            result = job()
            if inspect.isawaitable(result):
                result = await asyncio.wait_for(result, PATIENCE)
        except Exception:
            return {"errors": [traceback.format_exc(), *logged.messages]}
        return {"errors": list(logged.messages), "result": result}

    async def run_all():
        outcomes = {job.__name__: await run(job) for job in jobs}
        Path(sys.argv[2]).write_text(json.dumps(outcomes))

    asyncio.run(run_all())
