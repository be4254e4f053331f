"""Real headless Chromium, which can reach loopback only."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 120_000
"""It only ends a test that has failed."""

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    "--use-fake-device-for-media-stream",
]
_REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (event) => console.error(event.violatedDirective));
"""
# The page's polls and retries come sooner, so that a test does not sit through their waits.
_HURRY_TIMERS = """
for (const name of ["setTimeout", "setInterval"]) {
    const start = window[name];
    window[name] = (run, delay, ...rest) => start(run, Math.min(delay ?? 0, 200), ...rest);
}
"""


@contextmanager
def chromium(microphone=None):
    """Its microphone plays that WAV file over and over, or else beeps."""
    path = shutil.which("chromium")
    assert path, "These tests need `chromium` on PATH. Install it: apt-get install chromium."
    expect.set_options(timeout=PATIENCE_MS)
    flags = [*_FLAGS, f"--use-file-for-fake-audio-capture={microphone}"] if microphone else _FLAGS
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


@contextmanager
def tab(browser):
    """A page with a profile of its own. Each error that its tabs log must match `page.expected`."""
    with browser.new_context(permissions=["microphone"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(_REPORT_VIOLATIONS + _HURRY_TIMERS)
        page = context.new_page()
        errors, page.expected = [], "^$"
        context.on("console", lambda line: line.type == "error" and errors.append(line.text))
        context.on("weberror", lambda event: errors.append(str(event.error)))
        context.on("dialog", lambda dialog: dialog.accept())
        yield page
        unexpected = [error for error in errors if not re.search(page.expected, error)]
        assert not unexpected, unexpected


OUTAGE = "net::ERR_|status of 503|WebSocket connection"
"""What Chromium logs while a server is away."""


def open_panel(page, server, name):
    """Loads the playground, and returns the panel that is in view, whichever that later is."""
    page.goto(server.url)
    return show_panel(page, name)


def show_panel(page, name):
    panel = page.get_by_role("tabpanel")
    if panel.get_attribute("aria-label") != name:
        page.get_by_role("tab", name=name).click()
    return panel


def fill(panel, **fields):
    for label, value in fields.items():
        panel.get_by_label(label, exact=True).fill(str(value))


def press(panel, name):
    panel.get_by_role("button", name=name).click()


def wait_until_idle(panel):
    expect(panel.locator("[aria-disabled=true]")).to_have_count(0)


def send(panel, message):
    """Sends a chat message, and waits for the end of its answer."""
    fill(panel, Message=message)
    press(panel, "Send")
    wait_until_idle(panel)


def offered_fields(panel):
    return [text.strip() for text in panel.locator("label:visible").all_text_contents()]


def until(page, condition):
    """Waits for a JavaScript expression. Playwright's own wait needs `eval`, which is forbidden."""
    page.evaluate(f"""async () => {{
        for (const end = Date.now() + {PATIENCE_MS}; !({condition}); ) {{
            if (Date.now() > end) throw new Error("It never came true.");
            await new Promise((resolve) => setTimeout(resolve, 20));
        }}
    }}""")


def check_layout(page, name):
    """It fits a phone, and each control has a label. SCREENSHOTS names a folder for pictures."""
    controls = "input, textarea, select, progress, meter, button"
    unlabelled = f"""[...document.querySelectorAll("{controls}")]
        .filter((node) => !(node.labels.length || node.ariaLabel))
        .filter((node) => !(node.matches("button") && node.textContent))"""
    assert page.evaluate(f"{unlabelled}.map((node) => node.outerHTML)") == []
    for width in (360, 1200):
        page.set_viewport_size({"width": width, "height": 780})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            for scheme in ("dark", "light"):
                page.emulate_media(color_scheme=scheme)
                page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=True)
