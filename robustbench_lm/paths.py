"""Keep absolute paths, which name the user and the machine, out of the files that we write."""

# ruff: noqa: PTH112  (`Path.is_dir` raises on a name that is too long)

import os
import re
from pathlib import Path

_START = re.compile(r"""(?<![^\s'"`=,;(\[>])(?:[A-Za-z]:)?[\\/](?=[^\s\\/]+[\\/])""")
_SEPARATOR = re.compile(r"[\\/]")
#: A path ends at one of these, unless this machine has a folder with it in its name.
_END = re.compile(r"""[\s'"`<,]""")
_LONGEST_PATH = 4096


def without_absolute_paths(text: str) -> str:
    """Rewrite each absolute path in `text`: from the working directory if it lies in that, else as its last name."""
    parts, done = [], 0
    for start in (found.start() for found in _START.finditer(text)):
        if start >= done and (folder := _folder(text[start : start + _LONGEST_PATH])):
            parts += [text[done:start], _relative(Path(folder))]
            done = start + len(folder)
    return "".join([*parts, text[done:]])


def _folder(text: str) -> str:
    """The folders with which `text` starts, or nothing if this machine lacks the first, as for the class /m/01g317."""
    folders = [text[: found.end()] for found in _SEPARATOR.finditer(text)][1:]
    if not (folders and os.path.isdir(folders[0])):
        return ""
    return [folder for folder in folders if not _END.search(folder) or os.path.isdir(folder)][-1]


def _relative(folder: Path) -> str:
    here = Path.cwd()
    if folder == here or not folder.is_relative_to(here) or here in Path.home().parents:
        return ""
    return f"{folder.relative_to(here).as_posix()}/"
