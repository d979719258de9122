import shutil

import pytest
from console.kit import FLAGS
from playwright.sync_api import expect, sync_playwright
from support.needs import need

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    """For one module only: while Playwright is up, its event loop keeps any other from running."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(program, "Chromium on PATH (.ci/setup/browser.sh)")
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=program, args=FLAGS))
        browser.close()


@pytest.fixture
def tab(browser):
    """Opens pages. A script error, a breach of the policy or a request to another host fails the test."""
    contexts, faults = [], []

    def open_tab(url, **options):
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(60_000)
        page, home = context.new_page(), "/".join(url.split("/")[:3])
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(url)
        return page

    yield open_tab
    for context in contexts:
        context.close()
    assert faults == []
