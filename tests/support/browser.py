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


@contextmanager
def chromium(microphone):
    """Its microphone plays that WAV file over and over."""
    path = shutil.which("chromium")
    assert path, "These tests need `chromium` on PATH. Install it: apt-get install chromium."
    expect.set_options(timeout=PATIENCE_MS)
    flags = [*_FLAGS, f"--use-file-for-fake-audio-capture={microphone}"]
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=path, args=flags) as browser,
    ):
        yield browser


@contextmanager
def tab(browser):
    """A page with a profile of its own. Each error that it logs must match `page.expected`."""
    with browser.new_context(permissions=["microphone"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(_REPORT_VIOLATIONS)
        page = context.new_page()
        errors, page.expected = [], "^$"
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        yield page
        assert [error for error in errors if not re.search(page.expected, error)] == []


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
    unlabelled = """[...document.querySelectorAll("input, textarea, progress, meter, button")]
        .filter((own) => !(own.labels.length || own.ariaLabel || own.textContent))"""
    assert page.evaluate(f"{unlabelled}.map((node) => node.outerHTML)") == []
    for width, scheme in ((360, "dark"), (1200, "light")):
        page.set_viewport_size({"width": width, "height": 780})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=True)
