"""YAML files: those that ship with the package and those that users write."""

from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from robustbench_lm.errors import InputError, located, unknown

MAX_BYTES = 100_000
MAX_DEPTH = 20
MAX_VALUES = 50_000

Folder = Literal["configs", "attacks"]
_PACKAGE = Path(__file__).resolve().parent.parent


def shipped(folder: Folder) -> dict[str, Path]:
    """Presets or suites by name: inside an installed package, else beside the package in a checkout."""
    root = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.yaml"))}


def find_shipped(folder: Folder, name: str | Path) -> Path:
    """The shipped file of that name, or else the user's file at that path."""
    known, path = shipped(folder), Path(name).expanduser()
    if isinstance(name, str) and name in known:
        return known[name]
    if path.is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        neighbours = [other.name for other in path.parent.glob("*.y*ml")]
        hint = f"; {unknown('file', path.name, neighbours)}" if neighbours else ""
        raise InputError(f"{path}: no such file{hint}")
    raise unknown("preset" if folder == "configs" else "suite", str(name), known)


def read_yaml(path: Path) -> Any:
    """The file's contents as plain data."""
    with located(path):
        try:
            with path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(error.strerror) from None
        if len(content) > MAX_BYTES:
            raise InputError(f"the file is larger than the limit of {MAX_BYTES:,} bytes")
        return parse_yaml(content)


def parse_yaml(source: bytes | str) -> Any:
    """Parse YAML 1.2, where `1e-3` is a number and a repeated key is an error."""
    try:
        yaml = YAML(typ="safe", pure=True)
        if (root := yaml.compose(source)) is None:
            return None
        _check_size(root)  # first, since building the data already copies out every merge key
        return yaml.constructor.construct_document(root)
    except InputError:
        raise
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise InputError(
            f"broken YAML at line {mark.line + 1}: {error.problem}{context}{_invisible(source, mark.line)}"
        ) from None
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(f"not YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH} levels") from None


def _invisible(source: bytes | str, line: int) -> str:
    """Name a character near the line of an error that looks like a space and is none."""
    text = source if isinstance(source, str) else source.decode(errors="replace")
    near = "".join(text.splitlines()[max(0, line - 1) : line + 1])
    found = [name for mark, name in (("\t", "tab"), ("\xa0", "no-break space")) if mark in near]
    return f". Replace the {found[0]} near there with plain spaces." if found else ""


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [part for pair in node.value for part in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _check_size(root: Node) -> None:
    """Count values level by level, since aliases let a small file stand for a huge or endless one."""
    level, total = [root], 0
    for _ in range(MAX_DEPTH):
        branches = [node for node in level if isinstance(node, MappingNode | SequenceNode)]
        total += sum(len(node.value) for node in branches)
        if total > MAX_VALUES:
            raise InputError(f"more values than the limit of {MAX_VALUES:,}")
        level = [child for node in branches for child in _children(node)]
    if level:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH} levels")
