"""The modules of `data` import each other in one direction. import-linter skips imports made for type checking."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

from robustbench_lm import data


def test_there_is_no_import_circle():
    imports = {}
    for path in Path(data.__file__).parent.glob("*.py"):
        found = re.findall(r"(?:from|import) robustbench_lm\.data\b\.?(\w*)", path.read_text())
        imports[path.stem] = {name or "__init__" for name in found}
    del imports["__init__"]  # it imports the modules that register the built-ins, and none may import it
    assert set(TopologicalSorter(imports).static_order()) == set(imports)
