"""Headless Chromium with a fake microphone and the autoplay policy of a desktop browser."""

import shutil
from contextlib import contextmanager
from urllib.parse import urljoin

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require_program

BROWSER_TIMEOUT_MS = 120_000
DESKTOP_VIEWPORT = {"width": 1366, "height": 768}
SMALL_WINDOW_VIEWPORT = {"width": 880, "height": 720}
PHONE_VIEWPORT = {"width": 360, "height": 740}
SIDEWAYS_PHONE_VIEWPORT = {"width": 740, "height": 360}
CHROMIUM_FLAGS = [
    "--disable-gpu",  # an emulated one costs several times the CPU time of software compositing
    "--autoplay-policy=document-user-activation-required",
    "--use-fake-device-for-media-stream",
    "--use-fake-ui-for-media-stream",
]


def find_chromium():
    """Prefer the headless shell, which opens a page in under half the time."""
    return shutil.which("chromium-headless-shell") or require_program("chromium")


@contextmanager
def launch_chromium():
    executable_path = find_chromium()
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_FLAGS)


@contextmanager
def open_page(browser, url, viewport=DESKTOP_VIEWPORT, **context_options):
    """Yield a page at `url`; on exit, assert no script error, CSP violation or cross-origin request occurred."""
    context = browser.new_context(viewport=viewport, reduced_motion="reduce", locale="en-GB", **context_options)
    context.set_default_timeout(BROWSER_TIMEOUT_MS)
    page = context.new_page()
    origin = urljoin(url, "/")
    errors = []

    def record_csp_violation(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def record_cross_origin_request(request):
        if not request.url.startswith(origin):
            errors.append(request.url)

    page.on("pageerror", errors.append)
    page.on("console", record_csp_violation)
    page.on("request", record_cross_origin_request)
    try:
        page.goto(url)
        yield page
        assert errors == []
    finally:
        context.close()


def fits_viewport_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
