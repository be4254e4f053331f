"""The playground in real headless Chromium, against servers of the built-in stages."""

import base64
import io
import json
import runpy
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect

from omni_core.api import Audio
from omni_core.server import playground
from support.browser import (
    check_layout,
    chromium,
    fill,
    offered_fields,
    press,
    send,
    until,
    wait_until_idle,
)
from support.runtime import eventually
from support.server import serving
from support.sight_models import picture, save_sight_model
from support.speech import encoded, heard, spoken, words

KEY = "a/key+with=signs"  # Which no WebSocket subprotocol may have.
QUESTION = "What is the capital of France?"
SEED = 12345678901234567  # A JavaScript number would end in 8.
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

# Keeps what the page plays, and stops the player's clock 250 ms into the first piece. The
# microphone runs in real time, so a busy machine drops some of its sound. It is unplugged, and SAY
# stands in for it.
WATCH_SOUND = """async () => {
    const { Player } = await import("/playground/player.js"), { finished } = Player.prototype;
    Player.prototype.finished = function () {
        window.hasAllSound = true;
        return finished.call(this);
    };
    window.played = [];
    const { start } = AudioBufferSourceNode.prototype, { connect } = AudioNode.prototype;
    AudioBufferSourceNode.prototype.start = function (when) {
        if (!played.length) {
            this.context.suspend();
            Object.defineProperty(this.context, "currentTime", { value: when + 0.2505 });
        }
        played.push(this);
        start.call(this, when);
    };
    AudioBufferSourceNode.prototype.stop = function () { this.isStopped = true; };
    AudioNode.prototype.connect = function (to) {
        if (this instanceof MediaStreamAudioSourceNode) window.recorder = to;
        else connect.call(this, to);
    };
}"""
SAY = """async (base64) => {
    const bytes = Uint8Array.from(atob(base64), (sign) => sign.charCodeAt(0));
    const buffer = await recorder.context.decodeAudioData(bytes.buffer);
    const source = new AudioBufferSourceNode(recorder.context, { buffer });
    source.connect(recorder);
    AudioScheduledSourceNode.prototype.start.call(source);
}"""


def recording(text):
    audio = spoken(text)
    padded = np.pad(audio.waveform, ((0, 0), (audio.sample_rate, audio.sample_rate)))
    return encoded(replace(audio, waveform=padded), rate=48000)


@pytest.fixture(scope="module")
def question(tmp_path_factory):
    (path := tmp_path_factory.mktemp("sound") / "question.wav").write_bytes(recording(QUESTION))
    return path


@pytest.fixture(scope="module")
def browser(question):
    with chromium(microphone=question) as browser:
        yield browser


@pytest.fixture(scope="module")
def voice():
    with serving("voice-chat", "--platform", "cpu", "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def studio(checkpoint, tmp_path_factory):
    """Four tiny seeded models, side by side."""
    models = {MARKUP: checkpoint("stable_diffusion"), "wan": checkpoint("wan")}
    models["ddpm"] = checkpoint("ddpm")
    models["llava"] = save_sight_model(tmp_path_factory.mktemp("llava"), "llava")
    names = [f"--served-model-name={name}" for name in models]
    with serving(*models.values(), *names, "--platform", "cpu") as server:
        yield server


def choose(page, server, model):
    page.goto(server.url)
    page.get_by_label("Model", exact=True).select_option(model)
    return page.get_by_role("tabpanel")


def unlock(page, server, panel):
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("API key")).to_be_hidden()  # Its going moves the page and the focus.
    page.get_by_role("tab", name=panel).click()
    return page.get_by_role("tabpanel")


def short_and_seeded(route):
    """A busy machine must finish the answer, and Whisper must hear it."""
    route.continue_(post_data=route.request.post_data_json | {"seed": 0, "max_tokens": 16})


def played(page):
    text = page.evaluate("played.map((source) => source.buffer.getChannelData(0).join()).join()")
    return Audio(sample=0, waveform=np.array([text.split(",")], np.float32), sample_rate=24000)


def test_it_asks_for_the_key_and_then_shows_what_the_model_can_do(page, voice):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(voice.url)
    expect(page.get_by_label("API key")).to_be_focused()
    assert "whisper" not in page.content()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("This is not the server's key.")
    page.expected = "status of 401"
    check_layout(page, "key")
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Talk", "Speak", "Transcribe"])
    expect(page.locator("#backend")).to_have_text("cpu")
    expect(page.locator("#stages b")).to_have_text(["transcribe", "text", "speech"])
    expect(page.locator("#stages .state")).to_have_text(["ready"] * 3)
    page.get_by_role("tab", name="Chat").press("ArrowLeft")
    expect(page.get_by_role("tabpanel")).to_have_id("transcribe")
    assert all(url.startswith(voice.url) and "signs" not in url for url in addresses)
    assert "signs" not in json.dumps(page.context.storage_state(indexed_db=True))
    assert "signs" not in page.evaluate("JSON.stringify(sessionStorage)")
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()


def test_chat_keeps_its_history_and_markup_stays_text(page, voice):
    panel = unlock(page, voice, "Chat")
    page.route("**/completions", short_and_seeded)
    turns = panel.locator(".turn p")
    panel.get_by_label("Message").fill(QUESTION)
    page.keyboard.press("Enter")
    expect(turns).to_contain_text([QUESTION, "Paris"])
    wait_until_idle(panel)
    with page.expect_request("**/completions") as sent:
        page.keyboard.type(f"Repeat this: {MARKUP}\n")
    wait_until_idle(panel)
    history = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert history == [QUESTION, turns.nth(1).text_content(), f"Repeat this: {MARKUP}"]
    assert (turns.nth(2).text_content(), turns.locator("*").count()) == (history[2], 0)
    check_layout(page, "chat")
    press(panel, "New chat")
    with page.expect_request("**/completions") as sent:
        page.keyboard.type("Hello\n")
    assert len(sent.value.post_data_json["messages"]) == 1


def test_a_message_that_gets_no_answer_goes_back_in_the_box(page, voice):
    panel = unlock(page, voice, "Chat")
    box = panel.get_by_label("Message")
    box.fill(too_long := "7" * 9000)
    press(panel, "Send")
    expect(panel.get_by_role("alert")).to_contain_text("max_model_len")
    page.expected = "status of 400"
    expect(box).to_have_value(too_long)
    page.route("**/completions", lambda route: None)  # Held for ever.
    box.fill("Hello")
    press(panel, "Send")
    press(panel, "Stop")
    expect(box).to_have_value("Hello")
    assert (panel.locator(".turn").count(), panel.get_by_role("alert").count()) == (0, 0)


def test_an_answer_is_read_aloud_until_it_is_stopped(page, voice):
    panel = unlock(page, voice, "Chat")
    page.route("**/completions", short_and_seeded)
    page.evaluate(WATCH_SOUND)
    panel.get_by_label("Read aloud").check()
    panel.get_by_label("Message").fill(QUESTION)
    press(panel, "Send")
    expect(panel.locator(".assistant p")).to_contain_text("Paris")
    until(page, "window.hasAllSound")
    press(panel, "Stop")
    wait_until_idle(panel)
    assert page.evaluate("played.every((source) => source.isStopped)")
    assert "paris" in words(heard(played(page)))


def test_a_spoken_question_is_answered_aloud_and_can_be_talked_over(page, voice):
    calls, start = [], len(voice.log)

    def watch(socket):
        calls.append(frames := [])
        socket.on("framesent", lambda frame: frames.append(json.loads(frame)))
        socket.on("framereceived", lambda frame: frames.append(json.loads(frame)))

    def events(kind):
        return [event for event in calls[-1] if event["type"] == kind]

    def say(text):
        page.evaluate(SAY, base64.b64encode(recording(text)).decode())

    def hang_up():
        press(panel, "Hang up")
        wait_until_idle(panel)
        eventually(lambda: voice.log.count("WS /v1/realtime 101", start) == len(calls))

    page.on("websocket", watch)
    panel = unlock(page, voice, "Talk")
    press(panel, "Start talking")
    panel.locator(".user").first.wait_for(state="attached")  # The microphone was heard.
    hang_up()
    press(panel, "Clear transcripts")

    page.evaluate(WATCH_SOUND)
    questions, answer = panel.locator(".user p:not(:empty)"), panel.locator(".assistant").first
    press(panel, "Start talking")
    expect(panel.get_by_role("status")).to_have_text("Listening")
    say(QUESTION)
    expect(questions).to_have_text([QUESTION])
    expect(answer).to_contain_text("Paris")
    until(
        page,
        "played.some((source) => source.buffer.getChannelData(0).some((level) => level > 0.1))",
    )

    say("Tell me about cats.")
    expect(answer).to_contain_text("Interrupted")
    assert page.evaluate("played[0].isStopped")
    questions.nth(1).wait_for()
    eventually(lambda: page.title() and events("conversation.item.truncated"))  # Takes in frames.
    item = events("response.output_audio.delta")[0]["item_id"]
    for kind in ("truncate", "truncated"):
        cut = events(f"conversation.item.{kind}")[0]
        assert (cut["item_id"], cut["audio_end_ms"]) == (item, 250)
    assert not events("error")
    check_layout(page, "talk")
    hang_up()


def test_it_speaks_a_text_and_transcribes_a_file(page, voice, question):
    panel = unlock(page, voice, "Speak")
    panel.get_by_label("Text to say").fill("Good morning.")
    press(panel, "Say it")
    until(page, "document.querySelector('audio')?.currentTime > 0")
    check_layout(page, "speak")
    page.get_by_role("tab", name="Transcribe").click()
    panel.get_by_label("Choose a recording").set_input_files(question)
    expect(panel.locator(".attached")).to_contain_text("question.wav")
    press(panel, "Write it down")
    expect(panel.locator("figure p")).to_have_text(QUESTION)
    check_layout(page, "transcribe")


def saved(page, panel):
    with page.expect_download() as download:
        panel.get_by_role("link", name="Save").first.click()
    return download.value.path()


def test_it_makes_and_edits_the_picture_that_the_sdk_gets(page, studio):
    def same(path, answer):
        theirs = Image.open(io.BytesIO(base64.b64decode(answer.data[0].b64_json)))
        return np.array_equal(Image.open(path), theirs)

    panel = choose(page, studio, MARKUP)
    options = {"model": MARKUP, "seed": SEED, "num_inference_steps": 4}
    fill(panel, Prompt=MARKUP, Size="32x32", Steps=4, Seed=SEED)
    assert page.get_by_role("tab", include_hidden=True).all_text_contents() == ["Pictures"]
    press(panel, "Make picture")
    until(page, "document.querySelector('figure img')?.naturalWidth === 32")
    expect(panel.locator("figcaption > *")).to_contain_text([MARKUP, f"seed {SEED}", MARKUP])
    expect(page.locator("#model")).to_have_text(MARKUP)
    images, first = studio.client.images, saved(page, panel)
    assert same(first, images.generate(prompt=MARKUP, size="32x32", extra_body=options))

    panel.get_by_text("Edit a picture").click()
    panel.get_by_label("Picture to edit").set_input_files(first)
    expect(panel.locator(".attached img")).to_be_visible()
    fill(panel, Prompt="a red cat", Strength=0.5, Size="")
    press(panel, "Make picture")
    expect(panel.locator("figure")).to_have_count(2)
    edited = images.edit(image=first, prompt="a red cat", extra_body=options | {"strength": 0.5})
    assert same(saved(page, panel), edited)
    check_layout(page, "pictures")


def test_a_picture_shows_its_steps_and_cancel_stops_the_stage(page, studio):
    panel = choose(page, studio, MARKUP)
    fill(panel, Prompt="a cat", Size="256x256", Steps=999)  # Many minutes of work.
    press(panel, "Make picture")
    until(page, "document.querySelector('#pictures progress').value > 0")
    expect(panel.get_by_role("status")).to_contain_text("of 999")
    expect(page.locator("#stages")).to_contain_text("1 request")
    check_layout(page, "progress")
    press(panel, "Cancel")
    expect(panel.get_by_role("status")).to_have_text("Cancelled")
    expect(page.locator("#stages")).to_contain_text("idle")


def test_a_preview_shows_until_the_picture_takes_its_place(page, studio):
    panel = choose(page, studio, MARKUP)
    page.evaluate(
        """() => {
            window.loaded = [];
            const note = ({ target }) => loaded.push(`${target.alt}: ${target.naturalWidth}`);
            document.addEventListener("load", note, true);
        }"""
    )
    fill(panel, Prompt="a cat", Size="64x64", Steps=20, Previews=1)
    press(panel, "Make picture")
    until(page, "loaded.includes('a cat: 64')")
    assert page.evaluate("loaded") == ["A preview of the picture: 64", "a cat: 64"]
    expect(panel.locator("figure")).to_have_count(1)


def test_a_model_with_no_prompt_offers_only_what_it_takes(page, studio):
    panel = choose(page, studio, "ddpm")
    assert offered_fields(panel) == ["Steps", "Count", "Previews", "Seed"]
    expect(panel.get_by_text("Edit a picture")).to_be_hidden()
    fill(panel, Steps=2, Count=2, Seed=SEED)
    press(panel, "Make picture")
    expect(panel.locator(".results img")).to_have_count(2)
    links = panel.get_by_role("link", name="Save").all()
    names = [link.get_attribute("download") for link in links]
    assert names == [f"picture-{SEED + 1}.png", f"picture-{SEED}.png"]
    check_layout(page, "no-prompt")


def test_a_picture_in_a_chat_gets_the_answer_that_the_sdk_gets(page, studio, tmp_path):
    def answer_to(*parts):
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]
        create = studio.client.chat.completions.create
        answer = create(model="llava", messages=messages, seed=0, max_tokens=16)
        return answer.choices[0].message.content.lstrip()

    picture(0).save(file := tmp_path / "picture.png")
    panel = choose(page, studio, "llava")
    page.route("**/completions", short_and_seeded)
    panel.get_by_label("Add a picture").set_input_files(file)
    expect(panel.locator(".attached img")).to_be_visible()
    send(panel, QUESTION)
    url = f"data:image/png;base64,{base64.b64encode(file.read_bytes()).decode()}"
    seen = answer_to({"type": "image_url", "image_url": {"url": url}})
    assert panel.locator(".assistant p").text_content() == seen != answer_to()


def test_it_shows_a_stage_that_is_down(page, studio):
    """The report is a stand-in: the real one, changed."""
    stage = (report := studio.http.get("/health").json())["stages"][0]
    stage["healthy"] = False
    stage["replicas"][0] |= {"state": "down", "restarts": 5}
    page.expected = "status of 503"
    page.route(
        "**/health", lambda route: route.fulfill(status=503, json=report | {"status": "down"})
    )
    page.goto(studio.url)
    expect(page.locator("#health")).to_have_text("A stage is down")
    expect(page.locator("#stages .state")).to_have_text(["down", "ready", "ready", "ready"])
    expect(page.locator("#stages")).to_contain_text("5 restarts")


def test_a_video_shows_progress_can_be_cancelled_and_plays(page, studio):
    panel = choose(page, studio, "wan")
    fill(panel, Prompt="a cat", Size="128x128", Frames=33, Steps=1000)
    assert offered_fields(panel) == ["Prompt", "Size", "Frames", "Steps", "Guidance", "Seed"]
    page.expected = "status of 404"  # A poll may be on its way when the job is deleted.
    with page.expect_response("**/v1/videos") as created:
        press(panel, "Make video")
    until(page, "document.querySelector('.job progress')?.value > 0")
    press(panel, "Cancel")
    expect(panel.locator("figure")).to_have_count(0)
    assert studio.http.get(f"/v1/videos/{created.value.json()['id']}").status_code == 404
    fill(panel, Size="48x32", Frames=9, Steps=2)
    press(panel, "Make video")
    until(page, "document.querySelector('video')?.ended")
    assert panel.locator("video").evaluate("(tag) => [tag.videoWidth, tag.videoHeight]") == [48, 32]
    check_layout(page, "video")


def test_only_the_pages_own_files_are_served(studio):
    assert "default-src 'none'" in studio.http.get("/").headers["content-security-policy"]
    script = studio.http.get("/playground/page.js", headers={"If-None-Match": "*"})
    assert script.status_code == 200
    assert script.headers["content-type"] == "text/javascript; charset=utf-8"
    assert script.headers["cache-control"] == "no-cache"
    assert "default-src 'none'" in script.headers["content-security-policy"]
    for name in (
        "__init__.py",
        "offers.py",
        "..%2faccess.py",
        "missing.js",
        "index.html",
        "%00.js",
    ):
        assert studio.http.get(f"/playground/{name}").status_code == 404


def test_the_page_is_served_from_an_install_of_symlinks(tmp_path):
    """As `uv sync --link-mode symlink` makes one."""
    for file in Path(playground.__file__).parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    app = FastAPI()
    app.include_router(runpy.run_path(str(tmp_path / "__init__.py"))["router"])
    with TestClient(app) as client:
        assert client.get("/").status_code == 200
        assert client.get("/playground/page.js").status_code == 200


@pytest.fixture
def other_port(tmp_path):
    """Of a second server, with an empty page."""
    (tmp_path / "index.html").write_text("<!doctype html><title>Another site</title><body>")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["same site", "cross site"])
def test_another_origins_page_cannot_drive_a_server_with_no_key(page, studio, other_port, host):
    def was_refused(request):
        """By the server: a browser that only hid the answer would have let the work start."""
        lines = studio.log[start:].splitlines()
        return sum(f"{request} 403" in line and "Another site" in line for line in lines)

    jobs, start = studio.http.get("/v1/videos").json()["data"], len(studio.log)
    page.expected = "403|404|frame-ancestors"  # 404: the other site has no icon.
    page.goto(f"http://{host}:{other_port}")
    page.set_content(f"""<form method=post enctype=multipart/form-data
        action={studio.url}/v1/videos><input name=prompt value=cat><button>Send</button>""")
    page.evaluate("""() => {
        const [form] = document.forms;
        return fetch(form.action, { method: "POST", mode: "no-cors", body: new FormData(form) });
    }""")
    eventually(lambda: was_refused("POST /v1/videos"))

    opens = """(url) => new Promise((resolve) => Object.assign(new WebSocket(url), {
        onopen: () => resolve(true), onclose: () => resolve(false) }))"""
    assert not page.evaluate(opens, f"{studio.url.replace('http', 'ws')}/v1/realtime")
    eventually(lambda: was_refused("WS /v1/realtime"))

    frame = "(src) => document.body.append(Object.assign(document.createElement('iframe'), {src}))"
    with page.expect_event("requestfailed", lambda sent: sent.url == f"{studio.url}/") as framed:
        page.evaluate(frame, studio.url)
    assert framed.value.failure == "net::ERR_BLOCKED_BY_RESPONSE"

    press(page, "Send")
    expect(page.locator("body")).to_contain_text("origin_not_allowed")
    assert studio.http.get("/v1/videos").json()["data"] == jobs
