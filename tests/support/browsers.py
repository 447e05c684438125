"""Chromium, driven by Playwright, and what is on its screen."""

import os
import shutil
from contextlib import contextmanager

import cv2
import numpy as np

from .recordings import number_of

HOSTILE = '</script><!--<img src=x onerror="document.title=1">&amp;\''
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_OWN = ("file:", "data:", "blob:", "http://127.0.0.1:")
# What does not fit its box or the screen, and each word of a name that is broken over two lines.
_MISFITS = """() => {
  const faults = document.documentElement.scrollWidth > document.documentElement.clientWidth ? ["the page"] : [];
  for (const each of document.querySelectorAll("header *, main *")) {
    const isText = each.matches(".name, .ranges, #verdict, .card, td, figcaption");
    const isCut = each.clientWidth && each.scrollWidth > each.clientWidth + 1;
    if (isText && each.textContent && (isCut || (each.checkVisibility() && !each.getClientRects()[0].width))) {
      faults.push(`cut: ${each.textContent.slice(0, 40)}`);
    }
  }
  for (const each of document.querySelectorAll(".name, .picture + figcaption > *")) {
    for (const text of [...each.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE)) {
      for (const word of text.data.matchAll(/[a-z0-9]+/gi)) {
        const range = new Range();
        range.setStart(text, word.index);
        range.setEnd(text, word.index + word[0].length);
        if (range.getClientRects().length > 1) faults.push(`broken: ${word[0]}`);
      }
    }
  }
  return faults;
}"""


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    program = os.environ.get("EPIREEL_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "Install chromium, or name a browser that plays H.264 in EPIREEL_CHROMIUM."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--no-first-run"])
        yield launched
        launched.close()


@contextmanager
def watched_page(browser, **options):
    """It may leave no error of a script, and ask for nothing but files and the test's own server."""
    context, faults = browser.new_context(**{"viewport": {"width": 1400, "height": 1400}} | options), []

    def hear(message):
        if message.type in ("error", "warning") and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    context.on("console", hear)
    context.on("weberror", lambda error: faults.append(str(error.error)))
    context.on("request", lambda request: request.url.startswith(_OWN) or faults.append(request.url))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert not faults


def expect(page, selector):
    from playwright.sync_api import expect

    return expect(page.locator(selector))


def wait_for_text(page, selector, text):
    expect(page, selector).to_have_text(text)


def pixels(png):
    return cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def seen(locator):
    """What is on the screen, since a page from disk may not read its own video's pixels."""
    return pixels(locator.screenshot())


def numbers(page, within):
    return [number_of(seen(canvas)) for canvas in page.locator(f"{within} canvas").all()]


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()
    expect(page, "[role=tabpanel]:visible :is(.absent:text('Loading…'), [data-reading]:empty)").to_have_count(0)


def chart(page, title):
    """The plot of that title in the open tab, once it is drawn."""
    found = page.locator(".chart:visible", has=page.get_by_title(title, exact=True).and_(page.locator("h3")))
    found.scroll_into_view_if_needed()
    found.and_(page.locator("[aria-busy=false]")).wait_for()
    return found


def readings(page, title, name):
    """The legend's values for that name: the state's, and then the action's."""
    line = chart(page, title).locator(".named", has=page.get_by_text(name, exact=True))
    return line.locator("output").all_inner_texts()


def wait_for_list(page, ids):
    wait_for_text(page, "#list .open", ids)


def misfits(page):
    return page.evaluate(_MISFITS)
