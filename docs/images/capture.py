"""Retake the screenshots in this folder: python docs/images/capture.py reports/quick"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH = 1040
#: Each picture runs from the top of one element to the bottom of another.
PICTURES = {"report": ("header", "#leaderboard table"), "attacks": ("#attacks h2", "#attacks .charts")}


def main(run_folder: Path) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 900})
        page.goto((run_folder / "report.html").resolve().as_uri())
        for name, (first, last) in PICTURES.items():
            top = page.locator(first).first.evaluate("e => e.getBoundingClientRect().top") - 20
            bottom = page.locator(last).first.evaluate("e => e.getBoundingClientRect().bottom") + 14
            clip = {"x": 0, "y": top, "width": WIDTH, "height": bottom - top}
            page.screenshot(path=Path(__file__).with_name(f"{name}.png"), full_page=True, clip=clip)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
