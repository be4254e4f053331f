"""No prompt reaches a server's log, whoever quotes it and in whichever process."""

import json

import pytest

from support.runtime import WORKER, eventually
from support.server import serving

ENTRY_POINTS = "[omni.stages]\ngossip = support.gossip:Gossip\n"
SECRET = "Zanzibar"
IN_PROCESS, IN_WORKER = "acme/here", "acme/worker"


def serving_gossip(folder, stages, *flags):
    stages = [
        {"stage_id": number, "kind": "gossip", "inputs": [], "breaker_failures": 3, **stage}
        for number, stage in enumerate(stages)
    ]
    (deploy := folder / "gossip.yaml").write_text(json.dumps({"stages": stages}))
    return serving("--deploy", deploy, *flags, entry_points=ENTRY_POINTS)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """With --debug, no library is told to be quiet."""
    stages = [{"model": IN_PROCESS, "distributed_executor_backend": "uni"}]
    stages.append({"model": IN_WORKER, **WORKER})
    with serving_gossip(tmp_path_factory.mktemp("gossip"), stages, "--debug") as server:
        pids = [stage["replicas"][0]["pid"] for stage in server.stages()]
        assert pids[0] == server.process.pid != pids[1]
        yield server


def post(server, action, model=None, path="/v1/videos/sync"):
    return server.http.post(path, json={"prompt": f"{action} to {SECRET}", "model": model})


def assert_is_private(text):
    assert "zanz" not in text.lower()
    assert "90, 97, 110" not in text  # As a tokenizer of bytes would show it.


@pytest.mark.parametrize("model", [IN_PROCESS, IN_WORKER])
def test_a_librarys_message_keeps_its_own_words_and_loses_the_prompt(server, model):
    start = len(server.log)
    assert post(server, "chatter", model).status_code == 200
    assert_is_private(log := server.log[start:])
    assert "The following part of your input was truncated: ... (gossip.py:" in log
    assert "UserWarning: These tokens are odd: ..." in log
    assert "Printed: The enhanced prompt is ..." in log
    assert "KeyError" in log


@pytest.mark.parametrize("model", [IN_PROCESS, IN_WORKER])
def test_an_error_that_quotes_a_prompt_reaches_neither_the_log_nor_another_client(server, model):
    start = len(server.log)
    assert SECRET in post(server, "refuse", model).text
    assert post(server, "raise", model).status_code == 500
    for _ in range(2):
        job = post(server, "raise", model, "/v1/videos").json()["id"]
        eventually(lambda job=job: server.http.get(f"/v1/videos/{job}").json()["error"])
    other = server.http.post("/v1/videos/sync", json={"prompt": "a cat", "model": model})
    assert "failed 3 times in a row" in other.text
    assert_is_private(other.text)
    assert_is_private(log := server.log[start:])
    assert "ValueError: Cannot make a film of ..." in log
    assert 'gossip.py", line' in log


def test_a_refusal_that_quotes_a_body_does_not_reach_the_log(server):
    answer = server.http.post("/v1/videos", data={f"{SECRET}[": "a cat"})
    assert SECRET in answer.text
    eventually(lambda: f"[{answer.headers['x-request-id']}] POST" in server.log)
    assert_is_private(server.log)


def test_what_is_said_at_load_is_logged_whole(server):
    assert f"Loading {IN_PROCESS}" in server.log
    assert f"Loading {IN_WORKER}" in server.log


def test_the_operator_can_ask_for_whole_messages(tmp_path):
    with serving_gossip(tmp_path, [{}], "--log-prompts") as server:
        post(server, "raise")
        assert f"Cannot make a film of 'raise to {SECRET}'" in server.log
