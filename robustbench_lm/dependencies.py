"""Fingerprint a user's code by everything that can change what it does.

`Dependencies.add` follows live objects: a function's code, the globals and closures that it names, a module's
attributes and weights. Stored work is found by these fingerprints, so what goes into one must not change.
"""

import ast
import copyreg
import csv
import dis
import hashlib
import importlib.util
import io
import logging
import os
import sys
import threading
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import packages_distributions, version
from operator import attrgetter
from pathlib import Path, PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from robustbench_lm.errors import describe, is_user_code
from robustbench_lm.reads import Reads, files_named

#: As for the built-in components, the versions of these are not in a key.
ALWAYS_THERE = {"torch", "numpy", "pydantic", __package__, *sys.stdlib_module_names}
#: A file of these kinds is taken to be read if the code names it, since native code opens it unseen.
_READ_NATIVELY = (".safetensors", ".onnx", ".h5", ".hdf5", ".parquet", ".png", ".jpg")
_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes)
_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    logging.Logger,
    type(csv.writer(io.StringIO())),
)


class Dependencies:
    """What some code depends on, beyond the text of the file `home` that defines it.

    `sources` and `files` hold the digests of the user's Python files and of other files that were read.
    `unknown` says why the fingerprint may be incomplete, in which case it is never the same twice.
    """

    def __init__(self, home: str | None = None) -> None:
        self.sources: dict[str, str] = {}
        self.files: dict[str, str] = {}
        #: The texts in its code and values, and whether it may take one for an environment variable's name.
        self.texts: set[str] = set()
        self.names_variables = False
        self.modules: list[ModuleType] = []
        self.code: list[CodeType] = []
        self.unknown: str | None = None
        #: Files that were edited after they were imported. The fingerprint is that of the code in memory.
        self.outdated: set[str] = set()
        self._home, self._beyond_home = home, False
        self._hash, self._environment = hashlib.sha256(), dict[str, str | None]()
        self._cached: list[Any] = []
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

    @contextmanager
    def watch(self, reads: Reads) -> Iterator[None]:
        """Add what the code uses in the block. What it writes is its output, even if it reads that too."""
        self.clear_caches()
        with reads.of_calls():
            yield
        self.texts |= reads.texts
        self._environment |= reads.environment
        for code in reads.ran:
            self._source(code.co_filename)
        native = {file for file in self.named_files() if file.endswith(_READ_NATIVELY)}
        for file in filter(os.path.isfile, (reads.read | native) - reads.written):
            (self.sources if file.endswith(".py") else self.files)[file] = file_digest(file)

    def clear_caches(self) -> None:
        """Have the user's functions under `functools.cache` forget, so that they are seen to read their files."""
        for function in self._cached:
            function.cache_clear()

    def named_files(self) -> set[str]:
        return files_named(
            self.texts, {str(Path(file).parent) for file in self.sources if is_user_code(file)}
        )

    def named_variables(self) -> set[str]:
        return set(filter(str.isidentifier, self.texts)) if self.names_variables else set()

    def _note(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _walk(self, value: Any) -> None:
        if type(value) in _PLAIN or isinstance(value, PurePath):
            self.texts |= {str(value)} if isinstance(value, str | PurePath) else set()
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
                self._cached.append(value)
            return [value.__wrapped__]
        if isinstance(value, FunctionType | BuiltinFunctionType):
            bound = getattr(value, "__self__", None)
            inner = [bound] if not isinstance(bound, ModuleType) else []
            inner += closure_of(value) if "<locals>" in value.__qualname__ else []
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
        if isinstance(value, _STATELESS) or self._is_output(value):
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

    def _is_output(self, value: Any, depth: int = 5) -> bool:
        """Whether it is a file that is being written, or a library's object that holds one, as a logger does."""
        if isinstance(value, io.IOBase):
            return not value.closed and value.writable()
        file = getattr(sys.modules.get(type(value).__module__), "__file__", None)
        held = getattr(value, "__dict__", {}).values() if depth and file and not is_user_code(file) else ()
        return any(isinstance(part, threading.Thread) or self._is_output(part, depth - 1) for part in held)

    def _network(self, net: Any, torch: Any) -> list[Any]:
        if isinstance(net, torch.jit.ScriptModule):
            with zipfile.ZipFile(io.BytesIO(net.save_to_buffer())) as saved:  # all of its code and attributes
                names = [
                    name for name in saved.namelist() if not name.endswith((".debug_pkl", "serialization_id"))
                ]
                return [(name, hashlib.sha256(saved.read(name)).hexdigest()) for name in sorted(names)]
        if isinstance(net, torch.fx.GraphModule):
            held = [attrgetter(n.target)(net) for n in net.graph.nodes if n.op in ("get_attr", "call_module")]
            called = [node.target for node in net.graph.nodes if isinstance(node.target, FunctionType)]
            return [net.code, held, called, *net._forward_hooks.values(), *net._forward_pre_hooks.values()]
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
        if top in ALWAYS_THERE:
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
        self.code.append(code)
        self._source(code.co_filename)
        declared, compiled = _declarations(code.co_filename, self.sources.get(code.co_filename))
        # Code that is not its file's was typed at a prompt, or was imported before the file was edited.
        parts: list[Any] = [code.co_qualname if code in compiled else code, function.__defaults__]
        parts += [function.__kwdefaults__, vars(function), closure := closure_of(function)]
        self.outdated |= {code.co_filename} if compiled and code not in compiled else set()
        self._beyond_home |= code not in compiled or any(not isinstance(cell, type) for cell in closure)
        self._beyond_home |= declared.get(code.co_qualname) is not ... and bool(parts[1] or parts[2])
        if module := sys.modules.get(scope.get("__name__", "")):
            self.modules.append(module)
        names = names_in(code)
        self.names_variables |= not {"environ", "getenv"}.isdisjoint(names)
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
        self.texts.update(
            text for inner in _nested(code) for text in inner.co_consts if isinstance(text, str)
        )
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


def file_digest(file: str | Path) -> str:
    """The digest of a file's content, or of nothing if it is gone."""
    with suppress(OSError), Path(file).open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
    return ""


def current_digest(file: str) -> str:
    """As `file_digest`, without reading a file again while the system says that it is unchanged."""
    with suppress(OSError):
        status = Path(file).stat()
        return _digest_at(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return ""


@cache
def _digest_at(file: str, _status: tuple[int, ...]) -> str:
    return file_digest(file)


def package_digest(module: str) -> str:
    """The digest of every file in the installed package of that module. Empty for the user's own files."""
    top = sys.modules.get(module.partition(".")[0])
    places = getattr(top, "__path__", None) or [getattr(top, "__file__", None)]
    roots = [Path(place) for place in places if place and not is_user_code(place)]
    files = sorted(
        file
        for root in roots
        for file in (root, *root.rglob("*"))
        if file.suffix != ".pyc" and file.is_file()
    )
    return (
        hashlib.sha256(" ".join(current_digest(str(file)) for file in files).encode()).hexdigest()
        if files
        else ""
    )


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, with those of the functions inside it."""
    return sorted({name for inner in _nested(code) for name in inner.co_names})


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


def closure_of(function: Any) -> list[Any]:
    values = []
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _file_of(function: object) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "<")


_distributions = cache(packages_distributions)


def _versions(package: str) -> list[str]:
    return [version(name) for name in sorted(set(_distributions().get(package, ())))]
