"""The page as a browser shows it."""

import itertools
import re
import shutil
from pathlib import Path

import pytest
from report_fixtures import HOSTILE

from robustbench_lm import read_run, write_report

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

SCREEN = {"width": 1280, "height": 800}
UNFOLD = "document.querySelectorAll('details').forEach(details => details.open = true)"
#: Elements that reach past the right edge, but for those inside a plot or a table's own scrolling box.
OVERFLOWING = """[...document.querySelectorAll('body *')]
    .filter(e => !e.parentElement.closest('.scroll, svg') && e.getBoundingClientRect().right > innerWidth)
    .map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, full_report):
    """The open report. Any console message, script error, dialog or request fails the test."""
    page, events = browser.new_page(offline=True, viewport=SCREEN), []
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


def test_every_picture_loads_and_every_reference_has_a_target(page):
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) > 20
    assert min(widths) > 0
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(element => element.id)")
    assert len(ids) == len(set(ids))
    references = set(re.findall(r'(?:href="|url\()#([^")]*)', page.content()))
    assert references and references <= set(ids)
    assert page.evaluate("[...document.links].filter(link => !link.hash).map(link => link.protocol)") == [
        "data:"
    ]


def test_the_first_screen_answers_and_the_page_takes_five(page):
    assert page.evaluate("document.documentElement.scrollHeight") <= 5 * SCREEN["height"]
    for part in (".lead", ".bars", "dt:text('Over the runner-up')", "dt:text('Cost') + dd"):
        box = page.locator(part).first.bounding_box()
        assert box["y"] + box["height"] <= SCREEN["height"], part


def test_methods_are_chosen_and_details_unfold_without_scripts(browser, full_report):
    page = browser.new_page(java_script_enabled=False, offline=True)
    page.goto(full_report.as_uri())
    page.locator("#training > summary").click()
    for box in (page.locator(f"#training input{state}").first for state in (":checked", ":not(:checked)")):
        tag, before = box.get_attribute("class"), box.is_checked()
        line = page.locator(f"#training g.{tag}").first
        assert line.is_visible() == before
        page.locator(f"#training input.{tag}").click()
        assert line.is_visible() != before
    page.close()


def test_headings_stay_in_view(page):
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 300})
        leaderboard(page).locator("tbody th").last.evaluate("row => row.scrollIntoView({block: 'end'})")
        assert leaderboard(page).locator("tbody th").first.bounding_box()["y"] < 0
        assert -1 <= leaderboard(page).locator("thead th").nth(1).bounding_box()["y"] < 100


def test_a_run_folder_of_format_1_opens_whole(browser, tmp_path):
    run = read_run(Path(__file__).parents[1] / "formats/1/run")
    page = browser.new_page(java_script_enabled=False, offline=True)
    page.goto(write_report(run, tmp_path).as_uri())
    best = run.results.query("attack == 'worst_case'").nlargest(1, "value").iloc[0]
    assert page.locator(".card dd").first.inner_text().startswith(f"{best.method}, {best.value:.1%} (")
    for section in ("budget", "witnesses", "margins", "features", "training"):
        assert page.locator(f"#{section} figure").count()
    page.close()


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
    assert names(page)[-4:] == ["plain", "swept m=1", "swept m=4", "wide"]


def test_nothing_overflows_on_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate(UNFOLD)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate(OVERFLOWING) == []


def test_print_unfolds_everything_and_cuts_off_no_table(page):
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1000})  # A4 less its margins
    opened = page.locator("details[open]").count()
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 688
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    assert page.locator("details[open]").count() == opened


@pytest.mark.parametrize("width", [1280, 390])
def test_a_link_opens_its_folded_section(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert not page.locator("#audit table").first.is_visible()
    page.locator("#trust a[href='#audit']").first.click()
    assert page.locator("#audit table").first.is_visible()
    page.evaluate("location.hash = 'training'")
    page.locator("#training table").first.wait_for()


def test_a_list_sorts_by_its_numbers(page):
    page.evaluate(UNFOLD)
    listing = page.locator("#audit table.listing").first
    for descending in (True, False):
        listing.locator("thead th").nth(2).click()
        values = [
            float(text.split()[0]) for text in listing.locator("tbody td:nth-child(3)").all_inner_texts()
        ]
        assert len(set(values)) > 1 and values == sorted(values, reverse=descending)
    assert page.evaluate(
        "[...document.querySelectorAll(':is(.figures, .listing) thead th')].every(th => th.querySelector('button'))"
    )


def test_the_checkboxes_govern_every_plot_beneath_them_and_each_plot_names_its_lines(page):
    page.evaluate(UNFOLD)
    blocks = page.locator(".plots:has(fieldset)").all()
    assert len(blocks) > 5
    for block in blocks:
        box = block.locator("label", has_text="wide").locator("input")
        box.check()
        assert block.locator(".charts").get_by_text("wide", exact=True).locator("visible=true").count()
        figures = block.locator(".charts:not(.small) > figure").all()
        assert all(figure.get_by_text("wide", exact=True).count() for figure in figures)
        box.uncheck()
        assert not block.locator(".charts").get_by_text("wide", exact=True).locator("visible=true").count()
        assert not block.locator(f".charts .{box.get_attribute('class')}").locator("visible=true").count()


def test_on_a_phone_the_main_column_is_in_view_and_a_cut_table_says_so(page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.evaluate(UNFOLD)
    page.wait_for_function("document.querySelector('#attacks .frame').classList.contains('cut-left')")
    frames = page.evaluate(
        """[...document.querySelectorAll('.frame')].map(frame => [
            frame.querySelector('th.main').getBoundingClientRect().right,
            frame.querySelector('table').offsetWidth > frame.offsetWidth + 1,
            getComputedStyle(frame, '::before').content.includes('more columns')])"""
    )
    assert all(right <= 390 and cut == said for right, cut, said in frames)


def test_no_two_names_of_classes_overprint(browser):
    page = browser.new_page(offline=True, viewport=SCREEN)
    page.goto((Path(__file__).parents[2] / "reports/published/fashion-mnist-robustness/report.html").as_uri())
    page.evaluate(UNFOLD)
    for figure in page.locator("#features figure").all():
        boxes = figure.evaluate(
            "f => [...f.querySelectorAll('div > svg text')].map(t => t.getBoundingClientRect().toJSON())"
        )
        assert len(boxes) == 10
        for a, b in itertools.combinations(boxes, 2):
            assert (
                a["right"] < b["left"] or b["right"] < a["left"] or abs(a["y"] - b["y"]) > 0.8 * a["height"]
            )
    page.close()
