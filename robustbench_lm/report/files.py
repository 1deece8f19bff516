"""Putting a report's files into a folder."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from robustbench_lm.report import page, summary, tex
from robustbench_lm.report.blocks import Chart, Charts, Gallery, Section
from robustbench_lm.report.opening import opening
from robustbench_lm.report.sections import sections
from robustbench_lm.report.view import RunView
from robustbench_lm.results.files import write_index
from robustbench_lm.results.replacing import replacing
from robustbench_lm.store import write_atomically


def write_files(view: RunView, folder: Path) -> Path:
    answer, contents = opening(view), sections(view)
    texts = {
        "summary.md": summary.render(view, answer),
        "leaderboard.tex": tex.render(view),
        "report.html": page.render(view, answer, contents),
    }
    figures = _figures(contents)
    with replacing(folder, "report") as new:
        for name, text in texts.items():
            write_atomically(new / name, text.encode())
        for name, content in figures.items():
            write_atomically(new / "figures" / name, content)
        write_index(new / "figures", {name: hashlib.sha256(pdf).hexdigest() for name, pdf in figures.items()})
    return folder / "report.html"


def _figures(contents: Iterable[Section]) -> dict[str, bytes]:
    pictures: list[Chart | Gallery] = []
    for block in (block for section in contents for part in section.parts for block in part.blocks):
        pictures += (
            block.charts if isinstance(block, Charts) else [block] if isinstance(block, Gallery) else []
        )
    found: dict[str, bytes] = {}
    for picture in pictures:
        name, copy = f"{picture.name}.pdf", 1
        while name in found:  # `a|b` and `a b` have the same file name
            copy += 1
            name = f"{picture.name}-{copy}.pdf"
        found[name] = picture.pdf
    return found
