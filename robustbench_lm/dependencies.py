"""Fingerprint a user's code by everything that can change what it does.

`Dependencies.add` follows live objects: a function's code, the globals and closures that it names, a module's
attributes and weights. `Dependencies.watch` notes the files and environment variables that code reads as it runs.
"""

import ast
import copyreg
import dis
import hashlib
import importlib.util
import io
import logging
import os
import sys
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from robustbench_lm.errors import describe, is_user_code

#: As for the built-in components, the versions of these are not in a key.
_ALWAYS_THERE = {"torch", "numpy", "pydantic", __package__, *sys.stdlib_module_names}
#: Files that native code opens, where Python's audit hook does not see it. They are known by being named.
_READ_NATIVELY = (".safetensors", ".onnx", ".h5", ".hdf5", ".parquet", ".png", ".jpg")
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
_GETENV = type(os.environ).__getitem__.__code__
_watching = threading.local()


class Dependencies:
    """What some code depends on, beyond the text of the file `home` that defines it.

    `sources` and `files` hold the digests of the user's Python files and of other files that were read.
    `unknown` says why the fingerprint may be incomplete, in which case it is never the same twice.
    """

    def __init__(self, home: str | None = None) -> None:
        self.sources: dict[str, str] = {}
        self.files: dict[str, str] = {}
        self.modules: list[ModuleType] = []
        self.unknown: str | None = None
        #: Files that were edited after they were imported. The fingerprint is that of the code in memory.
        self.outdated: set[str] = set()
        self._home, self._beyond_home = home, False
        self._hash, self._environment = hashlib.sha256(), dict[str, str | None]()
        self._seen: dict[int, tuple[int, object]] = {}

    @property
    def digest(self) -> str:
        """The fingerprint, which is empty if the text of `home` decides everything."""
        if self.unknown:
            return uuid.uuid4().hex
        if not (self._beyond_home or self.files or self._environment or self.sources.keys() - {self._home}):
            return ""
        read = sorted(self.sources.values()), sorted(self.files.values()), sorted(self._environment.items())
        return hashlib.sha256(self._hash.digest() + repr(read).encode()).hexdigest()[:16]

    def add(self, value: object, *, from_home: bool = False) -> "Dependencies":
        """Add an object and all that it refers to. `from_home` says that the text of `home` decides its value."""
        self._beyond_home |= not from_home
        try:
            self._walk(value)
        except Exception as error:
            self.unknown = self.unknown or describe(error)
        return self

    def _note(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _walk(self, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, PurePath):
            self._named(value, self._home)
            return self._note(value)
        if type(value) in (tuple, list):
            self._note(type(value).__name__, len(value))
            for item in value:
                self._walk(item)
            return None
        if id(value) in self._seen:
            return self._note("again", self._seen[id(value)][0])
        self._seen[id(value)] = len(self._seen), value  # kept alive, so that no other object takes its id
        for part in self._parts(value):
            self._walk(part)
        return None

    def _parts(self, value: Any) -> list[Any]:
        """Take an object apart into simpler ones."""
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, FunctionType) and is_user_code(value.__code__.co_filename):
            return self._function(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, staticmethod | classmethod | property):
            return [getattr(value, "__func__", None) or value.fget]  # type: ignore[union-attr]
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            if hasattr(value, "cache_clear") and is_user_code(_file_of(value.__wrapped__)):
                value.cache_clear()  # or `watch` would not see the files that it read before
            return [value.__wrapped__]
        if isinstance(value, FunctionType | BuiltinFunctionType):
            bound = getattr(value, "__self__", None)
            inner = [bound] if not isinstance(bound, ModuleType) else []
            inner += _closure(value) if "<locals>" in value.__qualname__ else []
            return [*self._library(value.__module__, value.__name__), *inner]
        if isinstance(value, dict):
            return [type(value), *value.items(), getattr(value, "__dict__", None) or None]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(value, key=repr)]
        if torch and isinstance(value, torch.Tensor):
            dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
            content = dense.cpu().flatten().contiguous().clone().view(torch.uint8).numpy()
            return [str(value.dtype), tuple(value.shape), hashlib.sha256(content).hexdigest()]
        if numpy and isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
            return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if torch and isinstance(value, torch.nn.Module):
            return self._network(value, torch)
        if isinstance(value, _STATELESS) or (isinstance(value, io.IOBase) and value.writable()):
            return []
        if torch and isinstance(value, torch.ScriptObject):
            return [value.__getstate__()]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, value.co_consts]
        registered = copyreg.dispatch_table.get(type(value))
        reduced = (
            registered(value) if registered else value.__reduce_ex__(4)
        )  # how pickle would take it apart
        return (
            [reduced]
            if isinstance(reduced, str)
            else [list(p) if isinstance(p, Iterator) else p for p in reduced]
        )

    def _network(self, net: Any, torch: Any) -> list[Any]:
        if isinstance(net, torch.jit.ScriptModule):
            code, constants = net.code_with_constants
            return [str(net.inlined_graph), code, constants.const_mapping, net.state_dict()]
        if isinstance(net, torch.fx.GraphModule):
            return [net.code, net.state_dict(), list(net.children()), _attributes(net, torch.Tensor)]
        if hasattr(net, "_orig_mod"):  # torch.compile
            return [net._orig_mod]
        # Hooks are numbered in the order in which this process made them, so only their values count.
        state = {
            k: list(v.values()) if "_hooks" in k and isinstance(v, dict) else v for k, v in vars(net).items()
        }
        empty = [
            key for key, v in state.items() if key[0] == "_" and isinstance(v, dict | list | set) and not v
        ]
        return [type(net), *((key, v) for key, v in state.items() if key not in ("training", *empty))]

    def _library(self, module: str | None, name: str) -> list[Any]:
        top = (module or "builtins").partition(".")[0]
        if top in _ALWAYS_THERE:
            return [name if top == __package__ else f"{module}.{name}"]
        self._beyond_home = True
        return [f"{module}.{name}", _versions(top)]

    def _module(self, module: ModuleType) -> list[Any]:
        file = getattr(module, "__file__", None)
        if not (file and is_user_code(file)):
            return self._library(module.__name__, "")
        self._source(file)
        self.modules.append(module)
        return []

    def _class(self, kind: type) -> list[Any]:
        members = {
            name: member
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
        }
        module = sys.modules.get(kind.__module__)
        file = getattr(module, "__file__", None)
        if module and not (is_user_code(file) if file else kind.__module__ == "__main__"):
            return self._library(kind.__module__, kind.__qualname__)
        self._beyond_home |= not all(
            callable(member) or hasattr(member, "__get__") for member in members.values()
        )
        plain = {
            name: m
            for name, m in members.items()
            if type(m).__name__ not in ("member_descriptor", "_tuplegetter")
        }
        return [kind.__name__, kind.__bases__, module if file else None, *plain.items()]

    def _function(self, function: FunctionType) -> list[Any]:
        code, scope = function.__code__, function.__globals__
        self._source(code.co_filename)
        declared, compiled = _declarations(code.co_filename, self.sources.get(code.co_filename))
        # Code that is not its file's was typed at a prompt, or was imported before the file was edited.
        parts: list[Any] = [code.co_qualname if code in compiled else code, function.__defaults__]
        parts += [function.__kwdefaults__, vars(function), closure := _closure(function)]
        self.outdated |= {code.co_filename} if compiled and code not in compiled else set()
        self._beyond_home |= code not in compiled or any(not isinstance(cell, type) for cell in closure)
        self._beyond_home |= declared.get(code.co_qualname) is not ... and bool(parts[1] or parts[2])
        if module := sys.modules.get(scope.get("__name__", "")):
            self.modules.append(module)
        names = sorted({name for inner in _nested(code) for name in inner.co_names})
        found = [(name, scope[name]) for name in names if name in scope and name != "__file__"]
        for name, value in found:
            literal = type(value) in (*_PLAIN, tuple, list, dict) and repr(declared.get(name, ...)) == repr(
                value
            )
            code_like = callable(value) or isinstance(value, ModuleType)
            self._beyond_home |= not (literal or (code_like and declared.get(name) is ...))
        found += [
            (name, imported)
            for name in _imports(code, scope.get("__package__"))
            if (imported := self._import(name))
        ]
        # Of the user's modules, the attributes that the code names: `helper.SCALE`, `package.helper.scale`.
        modules = {id(value) for _, value in found}
        for _, value in found:
            if isinstance(value, ModuleType) and is_user_code(
                getattr(value, "__file__", None) or next(iter(getattr(value, "__path__", ())), "<")
            ):
                inner = [
                    (name, vars(value)[name]) for name in names if name in vars(value) and name != "__file__"
                ]
                found += [
                    pair for pair in inner if not (isinstance(pair[1], ModuleType) and id(pair[1]) in modules)
                ]
                modules |= {id(item) for _, item in inner}
        for constant in (constant for inner in _nested(code) for constant in inner.co_consts):
            self._named(constant, code.co_filename)
        return [*parts, *found]

    def _import(self, name: str) -> object:
        """Resolve an import inside a function. A library is not loaded for this, but named with its version."""
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name.partition(".")[0])
            if spec and is_user_code(spec.origin or next(iter(spec.submodule_search_locations or ()), "<")):
                return importlib.import_module(name)
            return spec and self._library(name, "")
        return None

    def _source(self, file: str) -> None:
        if file not in self.sources and Path(file).is_file():
            self.sources[file] = file_digest(file)

    def _read(self, file: str | PurePath) -> None:
        path = Path(file).absolute()
        system = path.parts[1:2] in (("proc",), ("sys",), ("dev",)) or path.suffix == ".pyc"
        if not system and str(path) not in self.files and path.is_file() and is_user_code(str(path)):
            (self.sources if path.suffix == ".py" else self.files)[str(path)] = file_digest(path)

    def _named(self, value: object, beside: str | None) -> None:
        if isinstance(value, str | PurePath) and str(value).endswith(_READ_NATIVELY):
            with suppress(OSError, ValueError):
                self._read(value)
                self._read(Path(beside or ".").parent / value)

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Note the files, modules and environment variables that the user's code uses during the block."""
        _install_audit_hook()
        outer = set(_frames(sys._getframe()))

        def by_user(start: FrameType | None) -> bool:
            for frame in _frames(start):
                if frame in outer or frame.f_code.co_filename.startswith("<frozen importlib"):
                    return False
                if is_user_code(frame.f_code.co_filename):
                    return True
            return False

        def opened(file: object, flags: int) -> None:
            if (
                isinstance(file, str | PurePath)
                and not flags & (os.O_WRONLY | os.O_RDWR)
                and by_user(sys._getframe())
            ):
                self._read(file)

        def called(frame: FrameType, event: str, _result: object) -> None:
            if event not in ("call", "return") or frame in outer:
                return
            callers = (
                f
                for f in _frames(frame.f_back)
                if f.f_globals.get("__name__") not in ("os", "collections.abc")
            )
            caller = next(callers, frame)
            from_user = caller not in outer and is_user_code(caller.f_code.co_filename)
            if frame.f_code is _GETENV and from_user and isinstance(key := frame.f_locals["key"], str):
                self._environment[key] = os.environ.get(key)
            if own := is_user_code(frame.f_code.co_filename):
                self._source(frame.f_code.co_filename)
            for value in list(frame.f_locals.values()) if own or from_user else ():
                self._named(value, None)

        profiler: Any = sys.getprofile()
        _watching.opened = opened
        sys.setprofile(called)
        try:
            yield
        finally:
            profiler.enable() if hasattr(profiler, "enable") else sys.setprofile(profiler)
            _watching.opened = None


def file_digest(file: str | Path) -> str:
    """The digest of a file's content, or of nothing if it is gone."""
    with suppress(OSError), Path(file).open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
    return ""


@cache
def _install_audit_hook() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := getattr(_watching, "opened", None)):
            _watching.opened = None  # the file is about to be opened again, for its digest
            try:
                opened(arguments[0], arguments[2])
            finally:
                _watching.opened = opened

    sys.addaudithook(hook)


@cache
def _declarations(file: str, _digest: str | None) -> tuple[Mapping[str, object], list[CodeType]]:
    """What a file's text decides: its constants by value, its imports and definitions as `...`, and its code."""
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}, []
    declared: dict[str, object] = {}
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            declared |= {alias.asname or alias.name.partition(".")[0]: ... for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            defaults = [] if isinstance(node, ast.ClassDef) else [*node.args.defaults, *node.args.kw_defaults]
            declared[node.name] = ... if all(map(_is_constant, filter(None, defaults))) else None
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and _is_constant(node.value):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            declared.setdefault(ast.unparse(target), eval(ast.unparse(node.value), {}))
    return declared, list(_nested(compile(tree, file, "exec", dont_inherit=True)))


def _is_constant(expression: ast.AST) -> bool:
    return not any(isinstance(node, ast.Name | ast.Call) for node in ast.walk(expression))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _imports(code: CodeType, package: str | None) -> Iterator[str]:
    """The modules that import statements inside a function name."""
    for inner in _nested(code):
        steps = list(dis.get_instructions(inner))
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from (name, *(f"{name}.{member}" for member in members.argval or ()))


def _closure(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _attributes(value: object, kind: type) -> dict[str, object]:
    return {name: item for name, item in vars(value).items() if isinstance(item, kind)}


def _file_of(function: object) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "<")


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


_distributions = cache(packages_distributions)


def _versions(package: str) -> list[str]:
    return [version(name) for name in sorted(set(_distributions().get(package, ())))]
