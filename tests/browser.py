"""Headless Chromium, and `anyq web` to point it at."""

import contextlib
import shutil
import subprocess

from playwright.sync_api import expect, sync_playwright

from tests import testbed

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
QUIET += ["--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 60_000


@contextlib.contextmanager
def chromium():
    """Playwright runs an event loop meanwhile, so `asyncio.run` fails until this is left."""
    if not (program := shutil.which("chromium")):
        testbed.unavailable("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


@contextlib.contextmanager
def tab(browser, **options):
    """With nothing stored. It fails if a script does, if the page's policy is broken, or if it asks another site."""
    problems, origins = [], set()

    def note(message):
        if message.type == "error" and "Failed to load resource" not in message.text and "fetch" not in message.text:
            problems.append(message.text)

    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("console", note)
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith("file:") or origins.add(request.url.split("/")[2]))
        yield page
    assert not problems
    assert len(origins) <= 1


class Web:
    """A running `anyq web`."""

    def __init__(self, process):
        self.process = process
        self.first_link = process.stdout.readline().strip()
        assert self.first_link, process.stderr.read()
        self.url = self.first_link.partition("/#")[0]

    def link(self):
        print(file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()


@contextlib.contextmanager
def web(user, *arguments, **options):
    with user.start("web", *arguments, stdin=subprocess.PIPE, **options) as process:
        try:
            yield Web(process)
        finally:
            process.terminate()
            process.said = process.stderr.read()
    assert process.returncode == 0 and "Traceback" not in process.said, process.said
