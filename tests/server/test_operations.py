"""Health, limits, access, logs and draining, on real servers with scripted stages."""

import asyncio
import json
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import httpx2
import openai
import pytest
import uvicorn
from fastapi import Request, Response
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omni_core.bench import load
from omni_core.cli.parser import build_parser
from omni_core.config.server import server_settings
from omni_core.plugin import InputError
from omni_core.server import lifetime, sockets
from omni_core.server.middleware import RequestMiddleware
from support import omni
from support.runtime import WORKER, eventually, extras, is_gone
from support.server import serving

KEY, CHAT = "sk-secret", "/v1/chat/completions"
FRIEND = "https://friend.example"
DEPTH = 'omni_queue_depth{kind="words",stage="0"}'


def words_file(folder, **stage):
    (file := folder / "words.yaml").write_text(
        json.dumps({"stages": [{"stage_id": 0, "kind": "words", **stage}]})
    )
    return file


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = "--max-queued-requests", 2, "--max-connections", 6, "--max-body-size", "1MiB"
    access = "--allow-origin", FRIEND, "--allow-host", "omni.example"
    with serving(
        "--deploy", words_file(tmp_path_factory.mktemp("open")), *limits, *access
    ) as running:
        yield running


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    names = "--served-model-name", "first", "--served-model-name", "org/second"
    file = words_file(tmp_path_factory.mktemp("keyed"))
    with serving("--deploy", file, "--api-key", KEY, *names) as running:
        yield running


def body(prompt, **options):
    return {"messages": [{"role": "user", "content": prompt}], **options}


def say(server, prompt, **options):
    answer = server.client.chat.completions.create(**body(prompt, model=server.model) | options)
    if options.get("stream"):
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer).split()
    return answer.choices[0].message.content.split()


@contextmanager
def raw(server, data):
    with socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port), 120) as connection:
        connection.sendall(data)
        yield connection


def posted(content, length=None):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {length or len(content)}\r\n\r\n{content}".encode()


def held(server):
    return server.stages()[0]["requests"]


def test_it_listens_on_loopback_port_8000_by_default():
    settings = server_settings({}, {})
    assert (settings.host, settings.port, settings.allow_media_host) == ("127.0.0.1", 8000, ())
    assert server_settings({}, {"OMNI_API_KEY": "a\n"}).api_key == "a"
    assert server_settings({"api_key": "b"}, {"OMNI_API_KEY": "a"}).api_key == "b"


@pytest.mark.parametrize(
    "typed",
    [
        {"api_key": ""},
        {"port": "65536"},
        {"max_n": "0"},
        {"job_ttl": "nan"},
        {"max_body_size": "big"},
        {"allow_origin": ["*"]},
        {"allow_media_host": ["https://example.org/pictures"]},
        {"lora_dir": "/no/such/folder"},
    ],
)
def test_a_bad_flag_is_refused_by_name(typed):
    with pytest.raises(InputError, match=next(iter(typed)).replace("_", "-")):
        server_settings(typed, {})


def test_a_busy_port_is_refused_before_the_model_is_looked_for(server):
    done = omni("serve", "/no/such/model", "--port", httpx2.URL(server.url).port)
    assert (done.returncode, done.stdout) == (2, "")
    assert "already in use" in done.stderr


def test_models_are_listed_by_their_served_names(keyed):
    assert [model.id for model in keyed.client.models.list()] == ["first", "org/second"]
    assert keyed.client.models.retrieve("org/second").abilities == ["chat"]
    assert say(keyed, "a b", model="org/second") == ["a", "b"]
    assert say(keyed, "a b", model="words") == ["a", "b"]
    with pytest.raises(openai.NotFoundError, match="Ask for 'first'"):
        say(keyed, "a", model="gpt-4o")


def test_the_key_guards_every_route_but_the_page_and_the_bare_health(keyed):
    paths = keyed.http.get("/openapi.json").json()["paths"]
    calls = [(method, path) for path, methods in paths.items() for method in methods]
    assert len(calls) > 12
    for headers in ({}, {"Authorization": "Bearer sk-wrong"}, {"Authorization": b"Bearer \xe9"}):
        with httpx2.Client(base_url=keyed.url, headers=headers, trust_env=False) as stranger:
            for method, path in [*calls, ("get", "/openapi.json"), ("get", "/nothing")]:
                if path not in ("/", "/health") and not path.startswith("/playground/"):
                    answer = stranger.request(method, path)
                    assert answer.json()["error"]["code"] == "invalid_api_key", path
            assert stranger.get("/health").json() == {"status": "ok"}
            assert stranger.head("/health").status_code == 200
    assert keyed.http.get("/health").json()["platform"] == "cpu"
    assert "sk-" not in keyed.log


def test_the_key_guards_the_websocket(keyed):
    url = keyed.url.replace("http", "ws") + "/v1/realtime"
    for key in ([], ["openai-insecure-api-key.sk-wrong"]):
        with pytest.raises(InvalidStatus, match="401"):
            connect(url, subprotocols=["realtime", *key], proxy=None)
    header = {"additional_headers": {"Authorization": f"Bearer {KEY}"}}
    for given in (header, {"subprotocols": ["realtime", f"openai-insecure-api-key.{KEY}"]}):
        with connect(url, proxy=None, **given) as session:
            assert json.loads(session.recv())["type"] == "session.created"


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": "https://other.example"}, "origin_not_allowed"),
        ({"Origin": "null"}, "origin_not_allowed"),
        ({"Origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"Sec-Fetch-Site": "cross-site"}, "origin_not_allowed"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "host_not_allowed"),
        ({"Host": "127.0.0.1.other.example"}, "host_not_allowed"),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "OMNI.example:443"}, None),
        ({"Origin": FRIEND, "Sec-Fetch-Site": "cross-site"}, None),
    ],
)
def test_only_its_own_page_and_allowed_sites_may_call(server, headers, code):
    answer = server.http.post(CHAT, json=body("a"), headers=headers)
    assert answer.json().get("error", {}).get("code") == code
    assert answer.status_code == (403 if code else 200)
    shared = FRIEND if headers.get("Origin") == FRIEND else None
    assert answer.headers.get("access-control-allow-origin") == shared


def test_an_address_beyond_loopback_needs_a_key_or_the_flag(monkeypatch):
    """The sockets are stand-ins, and the command has no model, so nothing listens there."""
    done = omni("serve", "--host", "0.0.0.0", "--port", 0)
    assert done.returncode == 2
    assert "Set OMNI_API_KEY, or give --allow-no-key" in done.stderr

    def bind(*flags, **environment):
        typed = vars(build_parser().parse_args(["serve", *flags]))
        return sockets.bind(server_settings(typed, environment))

    monkeypatch.setattr(socket, "socket", made := mock.Mock())
    for host in ("0.0.0.0", "[::]", "0"):
        with pytest.raises(InputError, match="--allow-no-key"):
            bind("--host", host)
    assert not made.called
    bind("--host", "0.0.0.0", "--allow-no-key")
    bind("--host", "0.0.0.0", OMNI_API_KEY=KEY)
    bind("--host", "localhost")
    assert made.return_value.bind.call_count == 3


@pytest.mark.parametrize(
    ("piece", "pause", "pieces_taken"),
    [(1, 20, 3), (100_000, 61, 0), (40_000, 20, 200)],
    ids=["a trickle", "a stall", "a slow upload of over an hour"],
)
def test_a_body_has_a_deadline_that_grows_with_what_it_has_sent(piece, pause, pieces_taken):
    """The event loop's clock is ours, so no time passes."""
    now, sent, answers = 0, 0, []

    async def receive():
        nonlocal now, sent
        if sent == 200:
            await asyncio.Event().wait()
        now += pause
        for _ in range(3):  # A deadline that has passed now fires.
            await asyncio.sleep(0)
        sent += 1
        return {"type": "http.request", "body": bytes(piece), "more_body": sent < 200}

    async def send(message):
        answers.append(message)

    async def reads_its_body(scope, receive, send):
        await Request(scope, receive).body()
        await Response()(scope, receive, send)

    async def serve():
        asyncio.get_running_loop().time = lambda: now
        service = mock.MagicMock(settings=server_settings({}, {}), draining=asyncio.Event())
        service.working = nullcontext
        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
        await RequestMiddleware(reads_its_body, service)(scope, receive, send)

    asyncio.run(serve())
    assert (sent, answers[0]["status"]) == (pieces_taken, 200 if pieces_taken == 200 else 408)


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (b"{", 400, "not JSON"),
        (b"[]", 400, "one JSON object"),
        (b"\xff\xfe{", 400, ""),
        (b"[" * 100_000, 400, ""),
        (b'{"messages": [{"role": "user", "content": "a"}], "top_p": NaN}', 400, "top_p"),
        (b'{"messages": [{"role": "user", "content": "a"}], "\\ud800": 1}', 400, ""),
        (b"[" + b"0," * 300_000, 413, "commas"),
        (b" " * (2**20 + 1), 413, "--max-body-size"),
        ([b" " * 2**16] * 17, 413, "--max-body-size"),
    ],
    ids=["cut", "list", "bytes", "deep", "NaN", "surrogate", "wide", "large", "large in chunks"],
)
def test_a_bad_body_gets_an_error_in_openais_shape(server, content, status, message):
    answer = server.http.post(CHAT, content=content, headers={"Content-Type": "application/json"})
    assert answer.status_code == status
    assert answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert message in answer.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "status"), [("multipart/mixed", 413), ("Multipart/Form-Data", 400)]
)
def test_only_a_form_may_have_any_number_of_commas(server, kind, status):
    answer = server.http.post(CHAT, content=b"," * 300_000, headers={"Content-Type": kind})
    assert answer.status_code == status


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(server):
    with raw(server, posted("", 2**40)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_full_queue_and_too_many_connections_get_429_while_health_answers(server, tmp_path):
    gate = tmp_path / "gate"
    with ThreadPoolExecutor(3) as threads, ExitStack() as stack:
        stack.callback(gate.touch)
        answers = [threads.submit(say, server, f"0:wait={gate} {n}") for n in range(3)]
        eventually(lambda: server.metric(DEPTH) == 2 and held(server) == 3)
        with pytest.raises(openai.RateLimitError) as full:
            say(server, "a", stream=True)
        assert (full.value.code, full.value.response.headers["retry-after"]) == ("queue_full", "1")

        def is_crowded():
            stack.enter_context(raw(server, posted("{", 100)))
            return "too_many_connections" in server.http.get("/v1/models").text

        eventually(is_crowded)
        assert server.http.get("/health").status_code == 200
    assert [answer.result() for answer in answers] == [["done", str(n)] for n in range(3)]
    eventually(lambda: server.http.get("/v1/models").is_success)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work_running_or_queued(server, tmp_path, stream):
    request = posted(json.dumps(body(f"a 0:wait={tmp_path}/never", stream=stream)))
    with raw(server, request):
        eventually(lambda: held(server) == 1)
        with raw(server, request):
            eventually(lambda: held(server) == 2)
        eventually(lambda: held(server) == 1)
    eventually(lambda: held(server) == 0)
    assert say(server, "next") == ["next"]


def test_a_failure_reaches_its_client_and_the_log_under_the_requests_id(server):
    with pytest.raises(openai.InternalServerError) as failure:
        say(server, "0:raise", stream=True)
    assert failure.value.request_id in failure.value.body["message"]
    assert f"ERROR [{failure.value.request_id}] ZeroDivisionError: it broke" in server.log
    with pytest.raises(openai.APIError, match="That word is bad"):
        say(server, "begun 0:reject", stream=True)
    assert say(server, "well") == ["well"]


def test_a_clients_text_stays_text_in_headers_and_logs(server):
    answer = server.http.get("/v1/models", headers={"X-Request-Id": "mine-1"})
    assert answer.headers["x-request-id"] == "mine-1"
    answer = server.http.get("/a%0AFORGED%1B[2J%E2%80%A8", headers={"X-Request-Id": "a] b"})
    name = answer.headers["x-request-id"]
    assert name.startswith("req_")
    eventually(lambda: f"[{name}] GET /a\\nFORGED\\x1b[2J\\u2028 404" in server.log)
    assert "[mine-1] GET /v1/models 200" in server.log


def test_metrics_are_prometheus_text_with_no_label_from_a_client(server):
    count = 'omni_requests_total{route="/v1/chat/completions",status="200"}'
    say(server, "a")
    server.http.get("/made-up")
    text = server.http.get("/metrics").text
    names = {family.name for family in text_string_to_metric_families(text)}
    assert names >= {"omni_queue_depth", "omni_stage_seconds", "omni_first_audio_seconds"}
    assert "made-up" not in text
    assert eventually(lambda: server.metric(count))
    assert server.metric('omni_stage_seconds_sum{kind="words",stage="0"}') > 0
    assert server.metric('omni_memory_bytes{process="server"}') > 2**20


def test_health_is_503_while_a_stage_is_down_and_sigterm_drains(tmp_path):
    broken, gate = tmp_path / "broken", tmp_path / "gate"
    file = words_file(
        tmp_path, **WORKER, **extras(broken_while=str(broken)), max_restarts=0, breaker_cooldown=1
    )
    with serving("--deploy", file, "--drain-timeout", 600) as server, ThreadPoolExecutor() as run:
        broken.touch()
        with pytest.raises(openai.InternalServerError, match="exited with code 3"):
            say(server, "0:exit")
        assert server.http.get("/health").status_code == 503
        eventually(lambda: server.stages()[0]["replicas"][0]["state"] == "down")
        assert server.http.post(CHAT, json=body("a")).json()["error"]["code"] == "stage_down"
        broken.unlink()
        eventually(lambda: server.http.get("/health").is_success)

        worker = server.stages()[0]["replicas"][0]["pid"]
        answer = run.submit(say, server, f"a 0:wait={gate} b", stream=True)
        eventually(lambda: held(server))
        server.process.terminate()
        eventually(lambda: server.http.get("/health").json()["status"] == "draining")
        assert server.http.post(CHAT, json=body("a")).json()["error"]["code"] == "shutting_down"
        gate.touch()
        assert answer.result() == ["a", "done", "b"]
        assert server.process.wait() == 0
        assert is_gone(worker)


@pytest.mark.parametrize("action", ["wait", "hang"])
def test_work_that_outlasts_the_drain_gets_an_error_and_the_server_ends(tmp_path, action):
    arguments = "--deploy", words_file(tmp_path), "--drain-timeout", 0.5
    with (
        serving(*arguments) as server,
        ThreadPoolExecutor() as run,
        raw(server, posted("{", 100)) as upload,
    ):
        answer = run.submit(say, server, f"a 0:{action}={tmp_path}/never", stream=True)
        eventually(lambda: server.metric("omni_first_token_seconds_count"))
        server.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            answer.result()
        assert upload.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(120) == 0


def test_draining_waits_for_a_slow_reader(tmp_path):
    large = posted(json.dumps(body("c" * 50_000, repeat=400)))
    with serving("--deploy", words_file(tmp_path), "--drain-timeout", 600) as server:
        with raw(server, large) as reader:
            eventually(lambda: f"POST {CHAT} 200" in server.log)
            server.process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                server.process.wait(5)  # uvicorn alone would wait for 3 s.
            content = reader.makefile("rb").read().partition(b"\r\n\r\n")[2]
        assert len(json.loads(content)["choices"][0]["message"]["content"].split()) == 400
        assert server.process.wait(120) == 0


def test_an_answer_that_is_never_read_is_let_go(monkeypatch):
    monkeypatch.setattr(lifetime, "IDLE_SECONDS", 0.05)
    server_end, client = socket.socketpair()
    client.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")

    async def serve():
        config = uvicorn.Config(Response(bytes(2**24)), interface="asgi3", log_config=None)
        connection = lifetime._Connection(config, state := uvicorn.server.ServerState(), {})
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, server_end)
        await asyncio.to_thread(eventually, lambda: not state.connections)

    with client:
        asyncio.run(serve())
        assert client.recv(12) == b"HTTP/1.1 200"


def test_each_of_a_crowd_gets_its_own_answer_or_429(tmp_path):
    outcomes = load.crowd(tmp_path, "cpu", 200, 1)["outcomes"]
    assert outcomes.keys() <= {"answered", "429"}
    assert outcomes["answered"] > 128


def test_a_short_soak_mixes_nothing_up_and_leaves_nothing_behind(tmp_path):
    found = load.soak(tmp_path, "cpu", 200, 100)
    assert not found["outcomes"].keys() & load.FAULTS
    assert found["outcomes"]["answered"] > 100
    assert found["outcomes"]["dropped"] > 5
    assert found["restarts"] == 2
    before, after = found["before"], found["after"]
    assert after.pop("memory_bytes") < 1.1 * before.pop("memory_bytes")
    assert after == before
