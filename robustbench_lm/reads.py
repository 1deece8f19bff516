"""Watch which files and environment variables some code uses while it runs."""

import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any

from robustbench_lm.errors import is_user_code

_GETENV = type(os.environ).__getitem__.__code__
#: What a user's Dataset reads when this file calls it is an example, and is keyed by its content.
_EXAMPLES = str(Path(__file__).with_name("data") / "stream.py")
_OUTSIDE = ("subprocess.Popen", "os.system", "socket.connect", "socket.sendto", "http.client.send")
_watching = threading.local()


class Reads:
    """What the code in the files that `counts` accepts has used, in the thread that watches it."""

    def __init__(self, counts: Callable[[str], bool] = is_user_code) -> None:
        self.counts = counts
        #: The paths that Python opened to read, and to write.
        self.read: set[str] = set()
        self.written: set[str] = set()
        #: The texts that it handled, among which are the names of the files that native code opened.
        self.texts: set[str] = set()
        self.environment: dict[str, str | None] = {}
        #: Whether it started a process or used the network.
        self.asked_outside = False
        #: Each function that ran, with its globals and its variables.
        self.ran: dict[CodeType, tuple[dict[str, Any], dict[str, Any]]] = {}

    @contextmanager
    def of_files(self) -> Iterator[None]:
        """Note the files that Python opens in the block. This does not slow it down."""
        _install_audit_hook()
        outer = set(_stack())

        def noted(event: str, arguments: tuple[Any, ...]) -> None:
            frames = takewhile(lambda frame: frame not in outer, _stack())
            callers = [frame.f_code.co_filename for frame in frames]
            since_import = takewhile(lambda caller: not caller.startswith("<frozen importlib"), callers)
            if _EXAMPLES in callers or not any(map(self.counts, since_import)):
                return
            if event in _OUTSIDE:
                self.asked_outside = True
            elif isinstance(arguments[0], str | PurePath) and _is_users_file(file := _absolute(arguments[0])):
                # A file that may be written too, as by `np.memmap`, is only known to be named.
                kept = self.texts if arguments[2] & os.O_RDWR else self.read
                (self.written if arguments[2] & (os.O_WRONLY | os.O_CREAT) else kept).add(file)

        _watching.noted = noted
        try:
            yield
        finally:
            _watching.noted = None

    @contextmanager
    def of_calls(self) -> Iterator[None]:
        """As `of_files`, and also note the functions that run, their texts and their environment variables."""
        outer = set(_stack())

        def called(frame: FrameType, event: str, _result: object) -> None:
            if event not in ("call", "return") or frame in outer:
                return
            caller = frame.f_back
            while caller and caller.f_globals.get("__name__") in ("os", "collections.abc"):
                caller = caller.f_back
            from_user = caller and caller not in outer and self.counts(caller.f_code.co_filename)
            if frame.f_code is _GETENV and from_user and isinstance(key := frame.f_locals["key"], str):
                self.environment[key] = os.environ.get(key)
            if own := self.counts(frame.f_code.co_filename):
                self.ran[frame.f_code] = frame.f_globals, dict(frame.f_locals)
            if own or from_user:
                self.texts.update(
                    str(v) for v in frame.f_locals.values() if issubclass(type(v), str | PurePath)
                )

        profiler: Any = sys.getprofile()
        with self.of_files(), ExitStack() as stack:
            # The collector would run the finalisers of unrelated objects, at random moments.
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            sys.setprofile(called)
            try:
                yield
            finally:
                profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)


def files_named(texts: set[str], folders: set[str]) -> set[str]:
    """The user's files that a text names: in the working folder, in `folders`, or in a folder that a text names."""
    texts = {text for text in texts if text and text.isprintable()}
    texts |= {text.lstrip("/") for text in texts}  # the end of f"{HERE}/teacher.pt"

    def paths(folders: set[str]) -> set[str]:
        return {_absolute(text, folder) for folder in folders for text in texts}

    folders = folders | {""}
    folders |= set(filter(os.path.isdir, paths(folders)))
    return set(filter(_is_users_file, filter(os.path.isfile, paths(folders))))


def _absolute(path: str | PurePath, folder: str = "") -> str:
    """Links are not followed, since one may come to point elsewhere."""
    return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))  # noqa: PTH100, PTH111, PTH118


def _is_users_file(path: str) -> bool:
    system = path.startswith(("/proc/", "/sys/", "/dev/")) or path.endswith(".pyc")
    return not system and is_user_code(path)


def _stack() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe())]


@cache
def _install_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" or event in _OUTSIDE) and (noted := getattr(_watching, "noted", None)):
            noted(event, arguments)

    sys.addaudithook(hook)
