"""The page as a browser shows it."""

import shutil

import pytest
from report_fixtures import HOSTILE

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

UNFOLD = "document.querySelectorAll('details').forEach(details => details.open = true)"
#: Elements that reach past the right edge, but for those inside a table's own scrolling box.
OVERFLOWING = """[...document.querySelectorAll('body *')]
    .filter(e => !e.parentElement.closest('.scroll') && e.getBoundingClientRect().right > innerWidth)
    .map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, full_report):
    """The open report. Any console message, script error, dialog or request fails the test."""
    page, events = browser.new_page(offline=True), []
    for name in ("console", "pageerror", "dialog"):
        page.on(name, lambda event: events.append(event))
    page.on("request", lambda request: events.append(request.url))
    page.goto(full_report.as_uri())
    yield page
    page.close()
    assert events == [full_report.as_uri()]


def leaderboard(page):
    return page.locator("#leaderboard table").first


def names(page):
    return leaderboard(page).locator("tbody .method").all_text_contents()


def test_every_picture_loads_and_every_link_has_a_target(page):
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 20
    assert min(widths) > 0
    assert page.evaluate("[...document.links].filter(a => !document.querySelector(a.hash)).length") == 0


def test_names_stay_text(page):
    assert set(HOSTILE) <= set(names(page))
    assert page.locator("script").count() == 1


def test_sorting_is_numeric_and_keeps_failed_methods_last(page):
    heading = leaderboard(page).locator("thead th").nth(5)  # has figures on both sides of 10
    for direction in ("descending", "ascending"):
        heading.locator("button").press("Enter")
        cells = leaderboard(page).locator("tbody td:nth-child(6)").all()
        values = [float(cell.get_attribute("data-value")) for cell in cells[:-1]]
        assert values == sorted(values, reverse=direction == "descending")
        assert heading.get_attribute("aria-sort") == direction
        assert names(page)[-1] == "a|b"
    leaderboard(page).locator("thead th").first.click()
    assert names(page)[-3:] == ["masking", "plain", "wide"]


def test_nothing_overflows_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate(UNFOLD)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(OVERFLOWING) == []


def test_print_unfolds_everything_and_cuts_off_no_table(page):
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 less its margins
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 688
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("details[open]").count() == 0
