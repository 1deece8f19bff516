"""Retake report.png, the first screen of a report: python docs/images/capture.py reports/quick"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH = 1280


def main(run_folder: Path) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.goto((run_folder / "report.html").resolve().as_uri())
        bottom = page.locator(".cards").first.evaluate("e => e.getBoundingClientRect().bottom") + 14
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": bottom}
        page.screenshot(path=Path(__file__).with_name("report.png"), full_page=True, clip=clip)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
