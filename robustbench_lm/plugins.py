"""Load a user's Python files, and key their components by everything that those depend on."""

import hashlib
import importlib.machinery
import importlib.util
import logging
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from robustbench_lm.dependencies import Dependencies, current_digest, package_digest
from robustbench_lm.errors import InputError, is_user_code, user_code
from robustbench_lm.reads import Reads
from robustbench_lm.registry import Spec, loading_together
from robustbench_lm.replay import Replay, Summary, summary
from robustbench_lm.seeds import seeded

PREFIX = "_user_"
#: The folders that were put on the import path, each with the time at which its modules were known to be current.
_folders: dict[Path, float] = {}
_STARTED = time.time()
#: How many of a plug-in's results are computed twice, to tell whether it is random in spite of the seeds.
_REPEATED = 2
_log = logging.getLogger(__name__)


def load_plugins(paths: Iterable[Path]) -> None:
    """Run the plug-in files of one run."""
    with loading_together():
        for path in dict.fromkeys(paths):
            import_file(path)


def import_file(path: Path) -> ModuleType:
    """Run a user's Python file as a module. It can import the files beside it, as they are now."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    path = path.resolve()
    _refresh_imports(path.parent)
    name = f"{PREFIX}{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, origin=str(path)))
    module.__file__ = str(path)
    sys.modules[name] = module
    with user_code(path), seeded(0, "user's file"):
        # Compiled afresh: a cached .pyc would hide an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), module.__dict__)
    return module


def _refresh_imports(folder: Path) -> None:
    """Put `folder` on the import path, and forget its modules if one was edited or is another folder's namesake."""
    if folder in _folders or str(folder) not in sys.path:
        others = [str(known) for known in _folders if known != folder and str(known) in sys.path]
        sys.path[:] = [entry for entry in sys.path if entry not in (*others, str(folder))] + [
            str(folder),
            *others,
        ]
    own, modules = {}, dict(sys.modules)
    tops = {name.partition(".")[0] for name in modules}
    here = {top for top in tops if (folder / top).is_dir() or (folder / f"{top}.py").is_file()}
    for name, module in modules.items():
        file = getattr(module, "__dict__", {}).get("__file__")
        if name.partition(".")[0] in here and isinstance(file, str) and is_user_code(file):
            own[name] = Path(file).resolve()
    ours = {name: file for name, file in own.items() if any(map(file.is_relative_to, (folder, *_folders)))}
    since = _folders.get(folder, _STARTED)
    if any(
        not (f.is_relative_to(folder) and f.is_file()) or f.stat().st_ctime > since for f in ours.values()
    ):
        for name, file in ours.items():
            del sys.modules[name]
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
    _folders[folder] = time.time() - 0.05  # file times lag behind the clock
    importlib.invalidate_caches()


def with_dependencies(spec: Spec, try_out: Callable[[Any], Iterable[Any]]) -> Spec:
    """Add to a plug-in's version a digest of the code, values, files and libraries that it depends on.

    `try_out` is given the built component, uses it briefly while its reads are watched, and yields what it computes:
    that is the spec's `replay`. A built-in, and a plug-in that depends on its own file alone, keep their versions.
    """
    found = spec.component
    if found.built_in:
        return spec

    def results(count: int | None = None) -> list[Summary]:
        summaries = []
        # The work itself meets and reports any error.
        with seeded(0, "dependencies"), suppress(Exception, SystemExit):
            for result in islice(try_out(spec.build()), count):
                summaries.append(summary(result))
        return summaries

    uses, reads = Dependencies(found.file), Reads(lambda file: file == found.file or is_user_code(file))
    with seeded(0, "dependencies"):
        uses.add(found.factory, from_home=True)
    uses.texts |= Dependencies().add(spec.settings).texts
    with uses.watch(reads):
        numbers = results()
    if uses.unknown:
        warn_of_unknown(f"the {spec.kind} {spec.name!r}", uses.unknown)
    for file in uses.outdated:
        _log.warning(
            "Warning: %s was edited after it was imported. The old code is used until you reload it.", file
        )
    named = uses.named_files() - reads.written - uses.sources.keys() - uses.files.keys()
    replay = Replay(
        numbers if results(_REPEATED) == numbers[:_REPEATED] else None,
        {file: current_digest(file) for file in named if Path(file).stat().st_size},  # an empty one is a flag
        tuple(uses.named_variables()),
        package_digest(found.factory.__module__),
    )
    version = "-".join(filter(None, (spec.version, uses.digest)))
    return replace(spec, version=version, sources=uses.sources, files=uses.files, replay=replay)


def warn_of_unknown(what: str, reason: str) -> None:
    _log.warning(
        "Warning: there is no telling whether %s has changed, so its work is done again: %s", what, reason
    )
