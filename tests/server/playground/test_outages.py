"""The page in real Chromium, while real servers sleep, stop and restart. Stages are stand-ins."""

from playwright.sync_api import expect

from support.browser import OUTAGE, check_layout, fill, open_panel, press, send, show_panel
from support.page_stages import serving_stand_ins


def test_the_page_follows_a_server_that_sleeps_dies_drains_and_changes(page, tmp_path):
    page.expected = f"{OUTAGE}|status of 401"
    (hold := tmp_path / "hold-camera").touch()
    health, job = page.locator("#health"), page.locator("#video .job p")
    models = page.get_by_label("Model", exact=True)
    with serving_stand_ins(tmp_path, "reasoner", flags=["--enable-sleep-mode"]) as server:
        panel = open_panel(page, server, "Chat")
        alert, answer = panel.get_by_role("alert"), panel.locator(".assistant").last
        server.http.post("/v1/omni/sleep", json={}).raise_for_status()
        send(panel, "Hello")
        expect(health).to_have_text("Asleep")
        expect(page.locator("#stages .state")).to_have_text("asleep")
        expect(panel.locator(".notice")).to_contain_text("This model is asleep.")
        expect(alert).to_contain_text("asleep")
        check_layout(page, "asleep")
        server.http.post("/v1/omni/wakeup", json={}).raise_for_status()
        expect(alert).to_be_hidden()
        expect(panel.locator(".notice")).to_be_hidden()

        fill(panel, Message="wait")
        press(panel, "Send")
        expect(answer).to_contain_text("Heard: wait")
    expect(answer).to_contain_text("Cut off")
    expect(health).to_have_text("No answer")
    send(panel, "Are you there")
    expect(alert).to_contain_text("The server does not answer.")
    check_layout(page, "no-answer")

    with serving_stand_ins(tmp_path, "reasoner", "camera", port=server.port) as server:
        expect(health).to_have_text("Healthy")
        expect(alert).to_be_hidden()
        expect(panel.get_by_label("Message")).to_have_value("Are you there")
        page.reload()
        expect(answer).to_contain_text("Cut off")

        models.select_option("camera-model")
        fill(panel, Prompt="a dog")
        press(panel, "Make video")
        expect(job).to_have_text("49%")
        models.select_option("reasoner-model")
        show_panel(page, "Chat")
        fill(panel, Message="wait")
        press(panel, "Send")
        expect(panel.locator(".assistant p")).to_have_text(["Heard: wait"] * 2)
        server.process.terminate()
        expect(health).to_have_text("Shutting down")
        check_layout(page, "draining")
        server.process.terminate()
        expect(answer).to_contain_text("Cut off")
        server.process.wait()

    expect(job).to_have_text("Waiting for the server")
    hold.unlink()

    with serving_stand_ins(tmp_path, "camera", port=server.port, flags=["--api-key", "new"]):
        page.get_by_label("API key").fill("new")
        press(page, "Connect")
        expect(page.locator("#model")).to_have_text("camera-model")
        expect(page.locator("#model-notice")).to_contain_text("now serves camera-model.")
        expect(panel.locator("video")).to_have_count(1)
        fill(panel, Prompt="a cat")
        press(panel, "Make video")
        expect(panel.locator("video")).to_have_count(2)
        check_layout(page, "another-model")
        expect(show_panel(page, "Chat").locator(".user")).to_have_count(2)
