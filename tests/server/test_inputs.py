"""Media from clients: data URIs, and URLs on the allow-list, against hosts started here."""

import asyncio
import base64
import gzip
import io
import json
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote_from_bytes

import openai
import pytest
from PIL import Image

from omni_core.config.server import ServerSettings
from omni_core.server.errors import ApiError
from omni_core.server.inputs import picture
from omni_core.server.service import Service
from support.server import serving


def saved(kind="png", size=(6, 4), **options):
    Image.new("RGB", size, (251, 239, 255)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def uri(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def claiming(width, height):
    """A PNG whose header states this size. Decoding it would fail."""
    header = b"IHDR" + struct.pack(">II", width, height) + saved()[24:29]
    return saved()[:12] + header + struct.pack(">I", zlib.crc32(header)) + saved()[33:]


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        path, _, target = self.path.partition("?")
        content = {"/a.png": saved(), "/big": bytes(2**21), "/gzip": gzip.compress(saved())}
        target = "/loop" if path == "/loop" else target
        self.send_response(302 if target else 200 if path in content else 404)
        self.send_header(*("Location", target) if target else ("Content-Type", "image/png"))
        if path == "/gzip":
            self.send_header("Content-Encoding", "gzip")
        self.end_headers()
        self.wfile.write(content.get(path, b""))


@contextmanager
def hosting():
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.asked, host.address = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with hosting() as allowed, hosting() as other:
        yield allowed, other


@pytest.fixture(scope="module")
def look(hosts, tmp_path_factory):
    file = tmp_path_factory.mktemp("looks") / "looks.yaml"
    file.write_text(json.dumps({"stages": [{"stage_id": 0, "kind": "looks"}]}))
    allowed = "--allow-media-host", hosts[0].address, "--allow-media-host", "localhost"
    limits = "--max-body-size", "1MiB", "--max-pixels", 10_000
    with serving("--deploy", file, *allowed, *limits) as server:

        def look(url):
            content = [{"type": "image_url", "image_url": {"url": url}}]
            messages = [{"role": "user", "content": content}]
            answer = server.client.chat.completions.create(model="looks", messages=messages)
            return answer.choices[0].message.content

        yield look


def test_pictures_as_people_send_them(look):
    for kind in ("png", "jpeg", "webp", "gif", "bmp", "tiff"):
        assert look(uri(saved(kind))) == "6x4"
    (turned := Image.Exif())[0x0112] = 6
    assert look(uri(saved("jpeg", exif=turned))) == "4x6"
    data = saved("bmp")
    safe = base64.urlsafe_b64encode(data).decode().rstrip("=")
    assert "_" in safe or "-" in safe
    for text in (base64.encodebytes(data).decode().replace("\n", "\r\n"), safe):
        assert look(f"DATA:image/png;charset=utf-8;BASE64,{text}") == "6x4"
    assert look(f"data:image/png,{quote_from_bytes(data)}") == "6x4"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (uri(claiming(101, 100)), "--max-pixels"),
        (uri(claiming(2**20, 2**20)), "--max-pixels"),
        (uri(saved(size=(90, 90))[:80]), "damaged"),
        (uri(saved("eps")), "not a picture"),
        ("data:image/png;base64,not*base64", "not base64"),
        ("data:", "not a picture"),
    ],
    ids=["large", "huge", "cut", "PostScript", "base64", "empty"],
)
def test_a_bad_picture_is_refused(look, url, message):
    with pytest.raises(openai.BadRequestError, match=message):
        look(url)


def test_the_pictures_of_open_requests_are_bounded():
    service = Service.__new__(Service)
    service.settings, service._open_pixels = ServerSettings(), 0
    large = uri(claiming(4096, 4096))

    async def request(count):
        for _ in range(count):
            with pytest.raises(ApiError) as refusal:
                await picture(service, large, "image")
        return refusal.value.status

    async def in_turn():
        return [await asyncio.create_task(request(count)) for count in (17, 16)]

    assert asyncio.run(in_turn()) == [429, 400]  # 400: it got as far as being decoded.


def test_a_path_is_never_opened(look, tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved())
    for url in (str(file), file.as_uri()):
        with pytest.raises(openai.BadRequestError, match="an upload, a data URI or a URL"):
            look(url)


def test_only_allowed_hosts_are_fetched_from_redirects_included(look, hosts):
    allowed, other = hosts
    assert look(f"http://{allowed.address}/a.png") == "6x4"
    assert look(f"http://{allowed.address}/go?/a.png") == "6x4"
    for url in (
        f"http://{other.address}/a.png",
        f"http://localhost:{other.server_port}/a.png",  # That name is allowed on port 80 alone.
        f"http://{allowed.address}@{other.address}/a.png",
        f"http://{allowed.address}/go?http://{other.address}/a.png",
        f"http://{allowed.address}/go?//{other.address}/a.png",
        f"http://{allowed.address}/go?ftp://{allowed.address}/a.png",
    ):
        with pytest.raises(openai.BadRequestError, match="--allow-media-host"):
            look(url)
    assert other.asked == []


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("/loop", 400, "redirects"),
        ("/gone", 400, "answered 404"),
        ("/big", 413, "--max-body-size"),
        ("/gzip", 400, "not a picture"),
    ],
)
def test_a_fetch_is_bounded(look, hosts, path, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as refusal:
        look(f"http://{hosts[0].address}{path}")
    assert refusal.value.status_code == status
