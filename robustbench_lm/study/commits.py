"""The git commits that a run was made from."""

import subprocess
from contextlib import suppress
from pathlib import Path


def commits(project: Path) -> dict[str, str]:
    """The commit of this package, if it runs from a checkout, and that of the user's `project` folder, if in git."""
    package, found = Path(__file__).parent, {}
    # An installed copy may lie in a virtual environment inside some other repository.
    if _git(package, "ls-files", "--", Path(__file__).with_name("manifest.py").name):
        found["robustbench-lm"] = _commit(package)
    if (own := _commit(project)) not in found.values():
        found["project"] = own
    return {name: commit for name, commit in found.items() if commit}


def _commit(folder: Path) -> str:
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    changed = commit and _git(folder, "status", "--porcelain", "--untracked-files=no")
    return commit + " with uncommitted changes" * bool(changed)


def _git(folder: Path, *arguments: str) -> str:
    """What git prints, or nothing if it fails or is not installed."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()
    return ""
