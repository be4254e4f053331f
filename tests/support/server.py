"""`omni serve` as a real process, with the official SDK as its client."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai

from support import OMNI
from support.scripted import ENTRY_POINTS


class Server:
    def __init__(self, process, url, folder, key):
        self.process, self.url, self.folder = process, url, folder
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=300, trust_env=False)
        self.model = self.client.models.list().data[0].id

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def stages(self):
        return self.http.get("/health").json()["stages"]

    def metric(self, sample):
        """0 for one that is absent."""
        lines = (line.rpartition(" ") for line in self.http.get("/metrics").text.splitlines())
        return next((float(value) for name, _, value in lines if name == sample), 0)


@contextmanager
def serving(*arguments, entry_points=ENTRY_POINTS, **environment):
    """On a free port. `entry_points` are installed as another package's would be."""
    arguments = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as name, (Path(name) / "log").open("w") as log:
        info = Path(name) / "site/scripted-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Name: scripted\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(entry_points)
        path = [str(info.parent), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
        isolation = {"PYTHONPATH": os.pathsep.join(filter(None, path)), "XDG_STATE_HOME": name}
        with subprocess.Popen(
            [*OMNI, "serve", "--port", "0", *arguments],
            env=os.environ | isolation | environment,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process:
            try:
                url = process.stdout.readline().strip()
                assert url, (Path(name) / "log").read_text()
                key = "--api-key" in arguments and arguments[arguments.index("--api-key") + 1]
                server = Server(process, url, Path(name), key)
                with server.client, server.http:
                    yield server
            finally:
                process.kill()
                print((Path(name) / "log").read_text()[-5000:])  # Shown if a test fails.
