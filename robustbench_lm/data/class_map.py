"""Which of a model's outputs stands for each class of the data. Nothing here is guessed."""

import json
import shlex
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from robustbench_lm.data.examples import Examples, class_key, is_number
from robustbench_lm.errors import InputError, describe, located, missing_extra, unknown

#: For each output, the names that it goes by. The first is the one that reports show.
Outputs = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ClassMap:
    """Names for all of the outputs, and single names tied to output numbers, which come first."""

    outputs: Outputs = ()
    pairs: dict[str, int] = field(default_factory=dict)

    def assign(self, examples: Examples, count: int) -> dict[str, int]:
        """The output, of `count`, for each class that the examples have."""
        if self.outputs and len(self.outputs) != count:
            raise InputError(
                f"--classes names {len(self.outputs)} classes, and the model has {count}. "
                "Name them all in order, or give pairs such as cat=3,dog=5."
            )
        known: defaultdict[str, set[int]] = defaultdict(set)
        for number, names in enumerate(self.outputs):
            for name in names:
                known[class_key(name)].add(number)
        # A model whose classes are called 1, 2 and 3 has no class 0, although it has an output 0.
        by_number = not self.pairs and not (known and all(map(is_number, known)))
        known.update({class_key(name): {number} for name, number in self.pairs.items()})
        present = [examples.names[position] for position in examples.y.unique().tolist()]
        if not known and not all(is_number(class_key(name)) for name in present):
            raise _no_names(present, count)
        assigned = {}
        for name in present:
            key = class_key(name)
            found = known.get(key) or ({int(key)} if by_number and is_number(key) else set())
            if len(found) != 1 or not 0 <= min(found) < count:
                raise InputError(f"{examples.first_of(name)}: {_fault(name, found, list(known), count)}")
            assigned[name] = min(found)
        return assigned


def _no_names(names: list[str], count: int) -> InputError:
    shown = names[:8]
    more = ",..." * (len(names) > len(shown))
    if len(names) == count:
        mend = (
            f"List them in the model's order, as in --classes {shlex.quote(','.join(shown) + more)}. If it "
        )
        mend += (
            "was trained on them in sorted order, as with ImageFolder or LabelEncoder, give --classes sorted."
        )
    else:
        pairs = shlex.quote(",".join(f"{name}=N" for name in shown) + more)
        mend = (
            f"Give each one's output number, as in --classes {pairs}, or a file with a name for every output."
        )
    return InputError(f"the model does not say which of its {count} outputs stands for which class. {mend}")


def _fault(name: str, found: set[int], known: list[str], count: int) -> str:
    if len(found) > 1:
        choices = " or ".join(shlex.quote(f"{name}={number}") for number in sorted(found))
        return f"the class {name!r} fits several of the model's outputs; choose with --classes {choices}"
    if found:
        return (
            f"the label {name} stands for output {min(found)}, and the model has only {count} classes, "
            f"0 to {count - 1}. If the labels are names, list them in the model's order with --classes."
        )
    return (
        f"{unknown('class', name, known)} Give its output number with --classes {shlex.quote(name + '=N')}."
    )


def read_class_map(text: str | None, own: Outputs, names: tuple[str, ...]) -> ClassMap:
    """The value of --classes, for a model that names its outputs `own` and data whose classes are `names`."""
    if text is None:
        return ClassMap(own)
    with located("--classes"):
        if text == "sorted":
            if all(map(is_number, names)) and sorted(names) != sorted(names, key=int):
                raise InputError(
                    "these names sort one way as text and another as numbers; list them in order"
                )
            return ClassMap(tuple((name,) for name in sorted(names)))
        if text == "imagenet":
            return ClassMap(imagenet_outputs("imagenet-1k"))
        if Path(text).suffix.lower() in (".txt", ".json") and "," not in Path(text).name:
            with located(text):
                return _from_file(Path(text), own)
        return _from_entries(text.split(","), own)


def _from_file(path: Path, own: Outputs) -> ClassMap:
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix.lower() == ".json" else text.strip().splitlines()
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(describe(error)) from None
    if isinstance(content, dict):
        # Both directions are common: ImageFolder's class_to_idx, and Hugging Face's id2label.
        content = [f"{a}={b}" if isinstance(b, int) else f"{b}={a}" for a, b in content.items()]
    if not isinstance(content, list):
        raise InputError("expected a list of names, or names with their output numbers")
    return _from_entries([str(entry) for entry in content if str(entry).strip()], own)


def _from_entries(entries: list[str], own: Outputs) -> ClassMap:
    parts = [[part.strip() for part in entry.rpartition("=")] for entry in entries]
    if not entries or not all(last for *_, last in parts):
        raise InputError("a name or number is missing")
    paired = [bool(name) and number.isdecimal() and name[-1] not in "<>" for name, _, number in parts]
    if not any(paired):
        return ClassMap(tuple((entry.strip(),) for entry in entries))
    if not all(paired):
        raise InputError(f"expected NAME=NUMBER like the others, not {entries[paired.index(False)]!r}")
    if len({class_key(name) for name, *_ in parts}) < len(parts):
        raise InputError("a name is given twice")
    return ClassMap(own, {name: int(number) for name, _, number in parts})


def imagenet_outputs(subset: str) -> Outputs:
    """Each class's English names and its WordNet id, from timm's lists."""
    try:
        from timm.data import ImageNetInfo
    except ImportError:
        raise missing_extra("The list of ImageNet's classes", "timm", "timm") from None
    info = ImageNetInfo(subset)
    lemmas = {name: info.label_name_to_description(name) for name in info.label_names()}
    return tuple((*text.split(", "), text, name) for name, text in lemmas.items())
