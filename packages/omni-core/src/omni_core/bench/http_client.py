"""Starts `omni serve`, and calls it with a client that takes little of the cores they share."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

from omni_core.config.server import KEY_VARIABLE
from omni_core.plugin import OmniError

PATIENCE_SECONDS = 120
"""A request that is silent for this long has hung."""


class ServerProcess:
    """A ServerProcess is `omni serve` with these arguments, on a free port.

    The folder takes its log, and is on its import path.
    """

    def __init__(self, folder: Path, *arguments: object) -> None:
        command = [sys.executable, "-Pm", "omni_core", "serve", "--port", "0", *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if name != KEY_VARIABLE}
        environment["PYTHONPATH"] = os.pathsep.join([str(folder), *filter(None, sys.path)])
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        try:
            assert self.process.stdout is not None
            with self.process.stdout as output:
                self.address = output.readline().strip().removeprefix("http://")
            if not self.address:
                raise OmniError(f"The server did not start: {(folder / 'log').read_text()[-500:]}")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Kills the server."""
        self.process.kill()
        self.process.wait()


@contextmanager
def http_request(address: str, path: str, body: object = None) -> Iterator[HTTPResponse]:
    """Yields the response to a GET, or to a POST of a JSON body, on a new connection."""
    with closing(HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
        if body is None:
            connection.request("GET", path)
        else:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def chat_body(prompt: str, **options: object) -> dict[str, object]:
    """Returns the body of a streamed chat request."""
    return {"messages": [{"role": "user", "content": prompt}], "stream": True, **options}


def chat_pieces(response: HTTPResponse) -> Iterator[str]:
    """Yields the text of a streamed chat answer.

    It raises `OmniError` for an error event, and `ConnectionError` if the stream ends early.
    """
    for line in filter(bytes.strip, response):
        if line.startswith(b"data: [DONE]"):
            return
        event: Any = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise OmniError(event["error"]["message"])
        text = event["choices"][0]["delta"].get("content")
        if text:
            yield text
    raise ConnectionError("The stream was cut short.")
