"""How the run was made, and how to make it again."""

import io
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML

from robustbench_lm.report import wording
from robustbench_lm.report.view import RunView
from robustbench_lm.results.schema import Manifest
from robustbench_lm.threat import format_eps

#: The only key in the config of a merged run. It lists each source's `name`, `command` and `config`.
MERGED = "merged"


@dataclass(frozen=True)
class Recipe:
    name: str
    command: str
    config: str


def origins(manifest: Manifest) -> list[dict[str, Any]]:
    """The runs that the results came from: the run itself, unless it is a merger."""
    own = {"name": manifest.name, "command": manifest.command, "config": manifest.config}
    return manifest.config.get(MERGED) or [own]


def recipes(manifest: Manifest) -> list[Recipe]:
    return [Recipe(found["name"], found["command"], _yaml(found["config"])) for found in origins(manifest)]


def overview(view: RunView) -> list[str]:
    """The size of the study, in a few words."""
    names = [wording.listed(wording.scope_name(scope.main) for scope in view.scopes)]
    if not view.is_eval:
        names += [wording.counted(len(view.all_methods), "method")]
        names += [wording.counted(len(view.manifest.seeds), "seed")]
    sizes = sorted({metadata.examples for metadata in view.manifest.datasets.values()})
    if sizes and any(view.worst_cases(scope.main) for scope in view.scopes):
        names.append(
            f"{' to '.join(f'{size:,}' for size in sorted({sizes[0], sizes[-1]}))} examples attacked"
        )
    return [name for name in names if name]


def metadata(view: RunView) -> list[tuple[str, str]]:
    manifest, protocol = view.manifest, view.manifest.protocol
    found = []
    for name, data in manifest.datasets.items():
        shape = " \N{MULTIPLICATION SIGN} ".join(map(str, data.input_shape))
        trained = f"{data.train_size:,} training examples, " if data.train_size else ""
        found.append(
            (
                f"Data: {name}",
                f"{len(data.classes)} classes, inputs of {shape}, {trained}{data.examples:,} test examples "
                f"attacked. ε is in {data.eps_unit}. "
                f"Fingerprints: test {data.test[:12]}, sample {data.sample[:12]}.",
            )
        )
    threats = (
        f"{wording.norm_name(norm)} at {', '.join(map(format_eps, values))}"
        for norm, values in protocol.threats.items()
        if values
    )
    found += [
        ("Threats", "; ".join(threats)),
        ("Input range", "{:g} to {:g}".format(*protocol.bounds)),
        ("Attack suite", f"{', '.join(protocol.suite)} (fingerprint {protocol.suite_fingerprint[:12]})"),
        ("Seeds", ", ".join(map(str, manifest.seeds))),
        ("Device", manifest.device),
        ("Versions", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())),
    ]
    return [(name, text) for name, text in found if text]


def _yaml(config: dict[str, Any]) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = None
    writer.representer.sort_base_mapping_type_on_output = False  # the first method is the baseline
    writer.dump(config, text)
    return text.getvalue()
