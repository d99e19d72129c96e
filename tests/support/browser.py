"""Real Chromium under Playwright, and the playground as a user works it."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from .processes import run, wait_for

_NAMES = ("chromium", "chromium-browser", "google-chrome")
# Chromium calls its makers at every start unless it is told not to.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


def find_chromium() -> str:
    """The one on PATH. Root on Debian, as in CI, gets it installed; nobody else's system is changed."""
    if found := next(filter(None, map(shutil.which, _NAMES)), None):
        return found
    assert os.geteuid() == 0 and shutil.which("apt-get"), "The browser tests need chromium on PATH. Install it."
    apt, variables = (
        ["apt-get", "-y", "-o", "DPkg::Lock::Timeout=300"],
        os.environ | {"DEBIAN_FRONTEND": "noninteractive"},
    )
    run(*apt, "update", env=variables)
    run(*apt, "install", "--no-install-recommends", "chromium", "fonts-liberation", env=variables)
    return "/usr/bin/chromium"


@contextmanager
def chromium() -> Iterator[Browser]:
    """Playwright keeps an event loop running in this thread, so close it before any test that calls `asyncio.run`."""
    expect.set_options(timeout=PATIENCE_MS)
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another pytest may be installing it.
        program = find_chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_FLAGS) as browser,
    ):
        yield browser


class Playground:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.sent: list[dict[str, Any]] = []
        """The body of each call to /generate/."""
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data_json))

    def enter_key(self, key: str) -> None:
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def view(self, name: str) -> None:
        self.page.get_by_role("tab", name=name).click()

    def press(self, name: str) -> None:
        """The last button of this name that can be seen."""
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def set(self, **fields: object) -> None:
        for name, value in fields.items():
            self.page.get_by_label("Find a setting").fill(name)
            self.page.locator(f"#settings-{name}").fill(str(value))
        self.page.get_by_label("Find a setting").fill("")

    def send(self, text: str) -> None:
        self.page.locator("#message").fill(text)
        self.page.keyboard.press("Enter")

    @property
    def answers(self) -> Locator:
        return self.page.locator(".answer:visible")

    def wait(self, count: int = 1, status: str = "done") -> Locator:
        """Wait until the view has this many answers and all have ended, and return the last."""
        expect(self.page.locator(".answer[aria-busy=false]:visible")).to_have_count(count)
        assert self.answers.last.get_attribute("data-status") == status, self.answers.last.inner_text()
        return self.answers.last

    def copy_as(self, language: str) -> str:
        """What the clipboard gets for the last answer."""
        self.press("Copy as…")
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("tab", name=language).click()
        self.page.evaluate("navigator.clipboard.writeText('')")
        dialog.locator(".primary").click()
        expect(dialog.locator(".primary")).to_have_text("Copied")
        # That label may be left from an earlier copy.
        copied = wait_for(lambda: self.page.evaluate("navigator.clipboard.readText()"))
        self.page.keyboard.press("Escape")
        return copied


@contextmanager
def playground(browser: Browser, url: str, **options: Any) -> Iterator[Playground]:
    """The page in a fresh profile. It must throw nothing, keep to its policy, and ask no other host for anything."""
    faults: list[str] = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((f"{url}/", "data:")) or faults.append(request.url))
        user = Playground(page)
        page.goto(url)
        try:
            yield user
        finally:
            print(*faults, sep="\n")
    assert not faults


def run_copied(language: str, text: str, **variables: str) -> str:
    """What a copied command or program prints."""
    command = [sys.executable, "-"] if language == "Python" else ["bash"]
    variables = os.environ | {"no_proxy": "*"} | variables
    done = subprocess.run(command, input=text.encode(), capture_output=True, env=variables, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()
