"""A Hugging Face hub on loopback, which can fail in the ways that the real one does."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import _http

from omni_core.checkpoints import find


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        """Each model's branches and commits, with the commit and the folder of each."""
        self.failing = {}
        """Patterns of file names, and the status with which each is answered."""
        self.outage = None
        """A status for every request, or "drop" or "hang"."""
        self.requests = []
        self.peeks = []
        """The requests for a range of a file's bytes, which are not among `requests`."""
        self.closing = threading.Event()

    def publish(self, model, folder, branch="main"):
        commit = hashlib.sha1(f"{model} {folder} {branch}".encode()).hexdigest()
        for name in (branch, commit):
            self.revisions.setdefault(model, {})[name] = commit, folder
        return commit

    def asked_for(self, pattern):
        """The files of that pattern that any request has named."""
        names = {path.split("/", 5)[5] for path in self.requests if "/resolve/" in path}
        return {name for name in names if fnmatch(name, pattern)}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        first_bytes = self.headers.get("Range", "").removeprefix("bytes=0-")
        (hub.peeks if first_bytes.isdecimal() else hub.requests).append(path)
        if hub.outage == "hang":
            hub.closing.wait()
        if hub.outage in ("hang", "drop"):
            return None
        if hub.outage:
            return self._answer(hub.outage)
        is_listing = path.startswith("/api/models/")
        owner, name, *rest = path.removeprefix("/api/models").split("/", 5)[1:]
        if (revisions := hub.revisions.get(f"{owner}/{name}")) is None:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        if (revision := rest[1] if rest else "main") not in revisions:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit, folder = revisions[revision]
        if is_listing:
            files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
            siblings = [{"rfilename": file.as_posix()} for file in files]
            if "blobs=true" in self.path.lower():
                for sibling in siblings:
                    sibling["size"] = (folder / sibling["rfilename"]).stat().st_size
            listing = {"id": f"{owner}/{name}", "sha": commit, "siblings": siblings}
            return self._answer(200, body=json.dumps(listing).encode())
        for pattern, status in hub.failing.items():
            if fnmatch(rest[2], pattern):
                return self._answer(status, {"X-Error-Code": "GatedRepo"} if status == 401 else {})
        if not (folder / rest[2]).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if first_bytes.isdecimal():
            with (folder / rest[2]).open("rb") as file:
                body = file.read(int(first_bytes) + 1)
                extent = f"bytes 0-{len(body) - 1}/{file.seek(0, os.SEEK_END)}"
            return self._answer(206, {"Content-Range": extent}, body)
        body = (folder / rest[2]).read_bytes()
        etag = f'"{hashlib.sha1(body).hexdigest()}"'
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": etag}, body)

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def mock_hub(monkeypatch, cache):
    """Points this process at a new hub, with an empty cache. Retries do not wait."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        point_at(monkeypatch, hub.endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(find, "_silent_until", find._silent_until)
        clock = SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr(_http, "time", clock)
        try:
            yield hub
        finally:
            hub.closing.set()
            _wait_for_downloads()
            hub.shutdown()


def _wait_for_downloads():
    """When one download fails, the others go on. If their hub were gone, the library would close
    the client that all threads share, in the middle of the next test's request."""
    for thread in threading.enumerate():
        if thread.name == "omni-hub":
            thread.join(timeout=30)


def point_at(monkeypatch, endpoint):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
