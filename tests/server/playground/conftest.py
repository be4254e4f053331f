import pytest

from support.browser import chromium, tab


@pytest.fixture(scope="module")
def browser():
    """Playwright runs an event loop in this thread, so it must not outlast the module."""
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tab(browser) as page:
        yield page
