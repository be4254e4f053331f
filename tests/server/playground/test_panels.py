"""The panels, and the work that they keep, in real Chromium. The stages are stand-ins."""

import base64
import io
import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import (
    OUTAGE,
    check_layout,
    fill,
    offered_fields,
    open_panel,
    press,
    send,
    show_panel,
    until,
    wait_until_idle,
)
from support.page_stages import noise, serving_stand_ins

KINDS = ("ears", "reasoner", "looker", "painter", "camera", "reader", "embedder")
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
SEED = 12345678901234567
STORED = json.loads((Path(__file__).parent / "stored_work_v1.json").read_text())

GIVE_FILE = """(target, [kind, name, base64]) => {
    const data = new DataTransfer();
    const bytes = Uint8Array.from(atob(base64), (sign) => sign.charCodeAt(0));
    data.items.add(new File([bytes], name, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
WRITE_STORE = """({ database, version, store, records, localStorage: items }) => {
    Object.entries(items).forEach(([key, value]) => localStorage[key] = JSON.stringify(value));
    const request = indexedDB.open(database, version);
    request.onupgradeneeded = () => {
        const table = request.result.createObjectStore(store, { keyPath: "id" });
        for (const { file, ...record } of records) {
            const bytes = Uint8Array.from(atob(file?.base64 ?? ""), (sign) => sign.charCodeAt(0));
            table.put(file ? { ...record, file: new File([bytes], file.name, file) } : record);
        }
    };
    return new Promise((resolve) => request.onsuccess = () => resolve(request.result.close()));
}"""
READ_STORE = """({ database, store }) => new Promise((resolve) => {
    indexedDB.open(database).onsuccess = ({ target: { result } }) => {
        result.transaction(store).objectStore(store).getAll().onsuccess = ({ target }) => {
            result.close();
            resolve({ version: result.version, records: target.result });
        };
    };
})"""
# The stand-in transcriber and voice detector would hear no words in the microphone's beeps.
END_TURN = """() => socket.send(JSON.stringify({ type: "input_audio_buffer.commit" }))"""
KEEP_SOCKET = """const { send } = WebSocket.prototype;
WebSocket.prototype.send = function (data) {
    window.socket = this;
    window.sent = (window.sent ?? 0) + 1;
    send.call(this, data);
};"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stand-ins")


@pytest.fixture(scope="module")
def server(folder):
    with serving_stand_ins(folder, *KINDS, flags=["--max-body-size", "1M"]) as server:
        yield server


def use(page, kind, panel_name):
    page.get_by_label("Model", exact=True).select_option(f"{kind}-model")
    return show_panel(page, panel_name)


def png(width):
    noise(width, width).save(file := io.BytesIO(), "png")
    return file.getvalue()


def upload(name, content, mime_type="image/png"):
    return {"name": name, "mimeType": mime_type, "buffer": content}


def another_tab(page, server):
    (other := page.context.new_page()).goto(server.url)
    return other, other.get_by_role("tabpanel")


def stored_records(page):
    """Waits for the page's writes. They must have no field that this version's fixture lacks."""
    stored = page.evaluate(READ_STORE, STORED)
    assert stored["version"] == STORED["version"]
    known = {(record["list"], field) for record in STORED["records"] for field in record}
    assert {(record["list"], field) for record in stored["records"] for field in record} <= known
    return stored["records"]


def reload(page):
    stored_records(page)
    page.reload()


def test_each_of_several_models_has_its_own_panels(page, server):
    panel = open_panel(page, server, "Chat")
    models = page.get_by_label("Model", exact=True)
    expect(models.locator("option")).to_have_text([f"{kind}-model" for kind in KINDS])
    assert offered_fields(panel) == ["Message"]
    send(panel, "Hello")
    use(page, "looker", "Chat")
    send(panel, "Hello")
    expect(panel.locator(".assistant b")).to_have_text(["reasoner-model", "looker-model"])
    expect(panel.locator(".assistant p")).to_have_text(["Heard: Hello", "I see []"])
    models.select_option("painter-model")
    expect(panel).to_have_id("pictures")
    assert offered_fields(panel) == ["Prompt", "Size", "Count", "Seed"]
    reload(page)
    expect(models).to_have_value("painter-model")
    expect(page.get_by_role("tab")).to_have_text(["Chat", "Pictures"])
    show_panel(page, "Chat")
    expect(panel.locator(".notice")).to_contain_text("To go on, choose reasoner-model.")
    expect(panel.get_by_label("Message")).to_be_hidden()
    check_layout(page, "earlier-work")


def test_a_model_that_makes_only_embeddings_gets_no_panel(page, server):
    page.goto(server.url)
    page.get_by_label("Model", exact=True).select_option("embedder-model")
    expect(page.locator("#no-panel")).to_have_text(
        "The playground has no panel for embedder-model. "
        "Programs can get its embeddings from POST /v1/embeddings."
    )
    assert page.get_by_role("tabpanel").count() == 0
    check_layout(page, "embeddings")


def test_chats_and_a_draft_outlast_a_reload_and_reasoning_stays_apart(page, server):
    panel = open_panel(page, server, "Chat")
    send(panel, "An older chat")
    press(panel, "New chat")
    send(panel, f"{MARKUP}?")
    fill(panel, Message="Half a thought")
    reload(page)
    expect(panel.locator(".turn p")).to_have_text([f"{MARKUP}?", f"Heard: {MARKUP}?"])
    expect(panel.get_by_label("Message")).to_have_value("Half a thought")
    panel.get_by_text("Reasoning").click()
    expect(panel.locator(".reasoning div")).to_have_text(f"Thinking about {MARKUP}?")
    assert panel.locator("img").count() == 0
    check_layout(page, "reasoning")
    with page.expect_request("**/completions") as sent:
        send(panel, "Go on")
    history = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert history == [f"{MARKUP}?", f"Heard: {MARKUP}?", "Go on"]
    press(panel, "Delete this chat")
    expect(panel.locator("option")).to_have_text(["Empty chat", "An older chat"])
    panel.get_by_label("Your chats").select_option(label="An older chat")
    expect(panel.locator(".assistant p")).to_have_text("Heard: An older chat")


def test_a_full_context_drops_the_oldest_turns_and_says_so(page, server):
    page.expected = "status of 400"
    panel = open_panel(page, server, "Chat")
    answers, note = panel.locator(".assistant p"), panel.locator(".assistant small").last
    for word in "abc":  # Each exchange takes 11 of the context's 40 words.
        send(panel, " ".join(word * 5))
    expect(note).to_be_empty()
    send(panel, "d d d d d")  # It fits, but leaves room for only two words.
    expect(answers.last).to_have_text("Heard: d d d d d")
    expect(note).to_contain_text("the first 4 turns of this chat were left out")
    with page.expect_request("**/completions") as sent:
        send(panel, "e e e e e")
    assert sent.value.post_data_json["messages"][0]["content"] == "c c c c c"
    send(panel, "f f f f f f f f")  # The server refuses this at first.
    expect(answers.last).to_have_text("Heard: f f f f f f f f")
    expect(note).to_contain_text("the first 8 turns")
    check_layout(page, "context")
    send(panel, too_long := "g " * 50)
    expect(panel.get_by_role("alert")).to_contain_text("Shorten it")
    expect(panel.get_by_label("Message")).to_have_value(too_long)
    expect(answers).to_have_count(6)


def test_a_picture_is_chosen_pasted_or_dropped_into_a_chat(page, server):
    def give(kind, width):
        file = [kind, f"{kind}.png", base64.b64encode(png(width)).decode()]
        panel.get_by_label("Message").evaluate(GIVE_FILE, file)

    panel = open_panel(page, server, "Chat")
    attached, alert = panel.locator(".attached li"), panel.get_by_role("alert")
    give("paste", 10)
    expect(alert).to_have_text("This model takes no such file.")
    use(page, "looker", "Chat")
    chooser = panel.get_by_label("Add a picture")
    chooser.set_input_files(upload("notes.txt", b"words", "text/plain"))
    expect(alert).to_contain_text("notes.txt is not a picture")
    chooser.set_input_files(upload("huge.png", bytes(2**21)))
    expect(alert).to_contain_text("--max-body-size of 1 MiB")
    chooser.set_input_files(upload(MARKUP, png(40)))
    expect(attached).to_have_count(1)
    give("paste", 50)
    expect(attached).to_have_count(2)
    give("drop", 60)
    expect(attached).to_have_count(3)
    press(panel, "Remove paste.png")
    reload(page)
    expect(attached.locator("span")).to_have_text([MARKUP, "drop.png"])
    send(panel, "What are these?")
    expect(attached).to_have_count(0)
    reload(page)
    until(page, "document.querySelector('.user img')?.naturalWidth === 40")
    send(panel, "And now?")
    expect(panel.locator(".assistant p")).to_have_text(["I see [40, 60]"] * 2)

    page.expected = "status of 400"
    chooser.set_input_files(upload("damaged.png", b"not a picture"))
    expect(attached).to_have_count(1)
    send(panel, "And this?")
    expect(alert).to_contain_text("image_url")
    expect(attached).to_have_count(1)
    check_layout(page, "chat-pictures")
    use(page, "reasoner", "Chat")
    press(panel, "Send")
    expect(alert).to_contain_text("reasoner-model does not see pictures")
    press(panel, "Remove damaged.png")
    send(panel, "Hi")
    expect(panel.locator(".assistant small").last).to_contain_text("was not shown")


def test_two_tabs_lose_nothing(page, server):
    panel = open_panel(page, server, "Chat")
    send(panel, "one")
    other, other_panel = another_tab(page, server)
    send(other_panel, "two")
    send(panel, "three")
    fill(panel, Message="The first tab's draft")
    fill(other_panel, Message="The second tab's draft")
    reload(page)
    for each, draft in ((panel, "first"), (other_panel, "second")):
        expect(each.locator(".user p")).to_have_text(["one", "two", "three"])
        expect(each.get_by_label("Message")).to_have_value(f"The {draft} tab's draft")

    other.close(run_before_unload=True)
    until(page, "Object.values(localStorage).some((draft) => !JSON.parse(draft).isOpen)")
    fill(panel, Message="wait")
    press(panel, "Send")
    _, new_panel = another_tab(page, server)
    expect(new_panel.get_by_label("Message")).to_have_value("The second tab's draft")
    expect(new_panel.locator(".assistant").last).to_contain_text("Heard: wait")
    expect(new_panel.locator(".assistant").last).to_contain_text("Another tab is writing")
    page.expected = OUTAGE
    reload(page)
    for each in (panel, new_panel):
        each.page.evaluate("{ const { now } = Date; Date.now = () => now() + 5000; null }")
        expect(each.locator(".assistant").last).to_contain_text("Heard: waitCut off")


def test_the_draft_of_a_tab_that_crashed_comes_back(page, server):
    """Its draft is a stand-in: one that is marked as open, beside an older one that was closed."""
    ((key, closed),) = STORED["localStorage"].items()
    crashed = {"id": "d2", "changed": closed["changed"] + 1, "isOpen": True}
    crashed["values"] = {"chat.message": "Typed before the crash"}
    drafts = {key: closed, key.replace("d1", "d2"): crashed}
    page.expected = "status of 404"
    page.goto(f"{server.url}/health")
    page.evaluate(WRITE_STORE, STORED | {"records": [], "localStorage": drafts})
    panel = open_panel(page, server, "Chat")
    expect(panel.get_by_label("Message")).to_have_value("Typed before the crash")


def test_results_stay_until_they_are_cleared(page, server):
    page.goto(server.url)
    panel = use(page, "reader", "Speak")
    panel.get_by_label("Text to say").fill("Good morning.")
    press(panel, "Say it")
    expect(panel.locator("audio")).to_have_count(1)
    with page.expect_download() as download:
        panel.get_by_role("link", name="Save").click()
    use(page, "ears", "Transcribe")
    sound = upload("morning.wav", download.value.path().read_bytes(), "audio/wav")
    panel.get_by_label("Choose a recording").set_input_files(sound)
    expect(panel.locator(".attached")).to_contain_text("morning.wav")
    press(panel, "Write it down")
    expect(panel.locator("figure p")).to_contain_text("samples")
    use(page, "painter", "Pictures")
    fill(panel, Prompt="a cat", Count=13, Seed=SEED)
    press(panel, "Make picture")
    wait_until_idle(panel)

    reload(page)
    expect(panel.locator("figure")).to_have_count(13)
    expect(panel.get_by_label("Seed", exact=True)).to_have_value(str(SEED))
    until(page, "document.querySelector('figure img').naturalWidth === 64")
    check_layout(page, "many-pictures")
    panel.get_by_role("button", name="Remove: a cat").first.click()
    expect(panel.locator("figure").first).to_contain_text(f"seed {SEED + 11}")
    press(panel, "Remove all")
    reload(page)
    expect(show_panel(page, "Transcribe").locator("figure p")).to_contain_text("samples")
    show_panel(page, "Speak")
    until(page, "document.querySelector('audio').duration > 0")
    assert page.locator("#pictures figure").count() == 0

    press(page, "Clear all work")
    assert stored_records(page) == []
    assert "a cat" not in page.evaluate("JSON.stringify(localStorage)")
    assert page.locator("figure").count() == 0


def test_the_microphone_has_a_sign_under_every_tab_and_calls_are_kept(page, server):
    def call():
        page.evaluate("window.sent = 0")
        press(show_panel(page, "Talk"), "Start talking")
        until(page, "sent > 5")
        page.evaluate(END_TURN)

    page.add_init_script(KEEP_SOCKET)
    panel = open_panel(page, server, "Talk")
    heard, sign = page.locator("#talk .user p:not(:empty)"), page.locator("#live")
    call()
    expect(heard).to_have_count(1)
    use(page, "painter", "Pictures")
    expect(sign).to_contain_text("The microphone is on")
    check_layout(page, "microphone")
    page.set_viewport_size({"width": 360, "height": 400})
    page.evaluate("scrollTo(0, 300)")
    expect(sign).to_be_in_viewport()
    press(sign, "Hang up")
    expect(sign).to_be_hidden()
    until(page, "socket.readyState === WebSocket.CLOSED")
    use(page, "reasoner", "Talk")
    call()
    expect(heard).to_have_count(2)
    reload(page)
    expect(panel.locator(".divider")).to_have_count(2)
    expect(heard).to_have_count(2)


def test_a_video_job_outlasts_a_reload_and_a_lost_network(page, server, folder):
    (hold := folder / "hold-camera").touch()
    page.goto(server.url)
    panel = use(page, "camera", "Video")
    jobs = panel.locator(".job p")
    for prompt in ("a cat", "fail"):
        fill(panel, Prompt=prompt, Seed=SEED)
        press(panel, "Make video")
        wait_until_idle(panel)
    reload(page)
    expect(jobs).to_have_text(["Queued", "49%"])
    check_layout(page, "video-jobs")
    page.expected = OUTAGE
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("No answer")
    expect(jobs).to_have_text(["Waiting for the server"] * 2)
    hold.unlink()
    page.context.set_offline(False)
    expect(jobs).to_contain_text(["This video failed"])
    expect(panel.get_by_role("link")).to_have_attribute("download", f"video-{SEED}.mp4")

    # The clip is in the browser now, and another client's job is fetched only on request.
    for job in server.client.videos.list().data:
        assert job.seed == SEED
        server.client.videos.delete(job.id)
    server.client.videos.create(prompt="a dog", model="camera-model")
    reload(page)
    until(page, "document.querySelector('video')?.videoWidth === 64")
    panel.get_by_text("Other jobs on this server (1)").click()
    check_layout(page, "video-ended")
    expect(panel.locator("video")).to_have_count(1)
    press(panel, "Show here: a dog")
    expect(panel.locator("video")).to_have_count(2)


def test_a_full_store_is_told_and_recovers_when_room_is_made(page, server):
    quota = {"origin": server.url, "quotaSize": 1_000_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    page.goto(server.url)
    panel, warning = use(page, "painter", "Pictures"), page.locator("#storage-warning")
    fill(panel, Prompt="a cat", Size="300x300", Count=5, Seed=1)  # Each takes about 230 kB.
    press(panel, "Make picture")
    expect(warning).to_contain_text("storage is full")
    expect(panel.get_by_role("link", name="Save")).to_have_count(5)
    check_layout(page, "storage-full")
    for _ in range(4):
        panel.get_by_role("button", name="Remove: a cat").last.click()
    expect(warning).to_be_hidden()
    reload(page)
    expect(panel.locator("figcaption")).to_contain_text(["seed 5"])


def test_a_browser_that_stores_nothing_is_told_and_still_works(page, server):
    """The refusal is a stand-in for that of a browser in which site data is blocked."""
    page.add_init_script("""for (const name of ["indexedDB", "localStorage", "sessionStorage"]) {
        const get = () => { throw new DOMException("Access is denied.", "SecurityError"); };
        Object.defineProperty(window, name, { get });
    }""")
    panel = open_panel(page, server, "Chat")
    send(panel, "Hello")
    expect(panel.locator(".assistant p")).to_have_text("Heard: Hello")
    expect(page.locator("#storage-warning")).to_contain_text("does not let the page store")


def test_work_stored_in_version_1_opens(page, server):
    # The health report has no icon, the last job is gone, and the sound and the clip are empty.
    page.expected = "status of 404|RANGE_NOT_SATISFIABLE"
    page.goto(f"{server.url}/health")
    page.evaluate(WRITE_STORE, STORED)
    panel = open_panel(page, server, "Chat")
    expect(page.get_by_label("Model", exact=True)).to_have_value("looker-model")
    expect(panel.locator(".turn p")).to_have_text(["What is it?", "A dot.", "Why?", "Be"])
    expect(panel.locator(".assistant").last).to_contain_text("Cut off")
    expect(panel.get_by_label("Message")).to_have_value("An unsent message")
    expect(panel.locator(".attached")).to_contain_text("unsent.png")
    until(page, "document.querySelector('.user img').naturalWidth === 1")
    expect(show_panel(page, "Talk").locator(".turn p")).to_have_text(["Hello there"])
    expect(show_panel(page, "Pictures")).to_contain_text(f"seed {SEED}")
    expect(show_panel(page, "Speak").locator("audio")).to_have_count(1)
    expect(show_panel(page, "Transcribe").locator("figure p")).to_have_text("Good morning.")
    expect(show_panel(page, "Video").locator("video")).to_have_count(1)
    expect(panel.locator(".job")).to_contain_text(["does not have the job", "It broke."])


def test_work_stored_by_a_newer_page_is_left_alone(page, server):
    page.expected = "status of 404"
    page.goto(f"{server.url}/health")
    page.evaluate(WRITE_STORE, STORED | {"version": 2, "localStorage": {}})
    before = page.evaluate(READ_STORE, STORED)
    send(open_panel(page, server, "Chat"), "Hello")
    expect(page.locator("#storage-warning")).to_contain_text("stored by a newer omni")
    assert page.evaluate(READ_STORE, STORED) == before
