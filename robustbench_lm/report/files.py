"""Putting a report's files into a folder."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from robustbench_lm.report import page, summary, tex
from robustbench_lm.report.blocks import Chart, Charts, Gallery, Section
from robustbench_lm.report.sections import sections
from robustbench_lm.report.view import RunView
from robustbench_lm.results.folder import Run
from robustbench_lm.store import write_atomically, writing

#: Lists the figures that the last report wrote, with their digests, to tell them from users' own files.
INDEX = ".written.json"
_FORMAT = 1


def write_files(run: Run, folder: Path) -> Path:
    view = RunView(run)
    contents = sections(view)
    texts = {
        "summary.md": summary.render_markdown(view),
        "leaderboard.tex": tex.render(view),
        "report.html": page.render(view, contents),
    }
    _replace_figures(folder / "figures", _figures(contents))
    for name, text in texts.items():
        write_atomically(folder / name, text.encode())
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


def _replace_figures(folder: Path, figures: dict[str, bytes]) -> None:
    with writing(folder):
        earlier = _read_index(folder)
        for path in folder.glob("*.pdf"):
            stale = path.name in earlier and path.name not in figures
            if stale and path.is_file() and _digest(path.read_bytes()) == earlier[path.name]:
                path.unlink()
        (folder / INDEX).unlink(missing_ok=True)
    if figures:
        index = {name: _digest(content) for name, content in figures.items()}
        write_atomically(folder / INDEX, json.dumps({"format": _FORMAT, "files": index}, indent=2).encode())
    for name, content in figures.items():
        write_atomically(folder / name, content)


def _read_index(folder: Path) -> dict[str, str]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        return dict(index["files"]) if index["format"] == _FORMAT else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
