"""How the run was made, and how to make it again."""

import io
import shlex
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML

from robustbench_lm.report import wording
from robustbench_lm.report.view import RunView
from robustbench_lm.results.files import file_name
from robustbench_lm.results.schema import Manifest
from robustbench_lm.threat import NORMS, format_eps

#: The only key in the config of a merged run. It lists each source's `name`, `command`, `commits` and `config`.
MERGED = "merged"


@dataclass(frozen=True)
class Recipe:
    """What makes one run again. A study's `config` is to be saved as `file`; an eval needs only its `command`."""

    name: str
    commit: str
    instruction: str
    command: str
    config: str
    file: str | None


def origins(manifest: Manifest) -> list[dict[str, Any]]:
    """The runs that the results came from: the run itself, unless it is a merger."""
    own = manifest.model_dump(include={"name", "command", "commits", "config"})
    return manifest.config.get(MERGED) or [own]


def recipes(manifest: Manifest) -> list[Recipe]:
    found = []
    for origin in origins(manifest):
        commits = "; ".join(f"{commit} ({of})" for of, commit in origin.get("commits", {}).items())
        instruction, command, file = (
            "Run this in a folder that has the same model and data.",
            origin["command"],
            None,
        )
        if manifest.kind == "run":
            file = f"{file_name(origin['name'])}.yaml"
            instruction = (
                f"Save the config as {file} and run this. Relative paths in it start from its folder."
            )
            command = shlex.join(["run-bench", file])
        commit = commits or "None was recorded."
        found.append(Recipe(origin["name"], commit, instruction, command, _yaml(origin["config"]), file))
    return found


def report_options(view: RunView) -> str:
    """The options of `run-bench report` that give this choice of methods, names and spread."""
    words = []
    if list(view.shown) != view.run_methods:
        words += [word for method in view.shown for word in ("--methods", method)]
    for method, name in view.shown.items():
        words += ["--rename", f"{method}={name}"] * (name != method)
    flags = {"--deviation": view.deviation, "--no-examples": not view.shows_examples}
    return shlex.join(words + [flag for flag, given in flags.items() if given])


def overview(view: RunView) -> list[str]:
    """The size of the study, in a few words."""
    datasets = wording.listed(dict.fromkeys(scope.main.dataset for scope in view.scopes))
    models = wording.listed(dict.fromkeys(scope.main.model for scope in view.scopes if scope.main.model))
    names = [f"{models} on {datasets}" if models else datasets]
    if not view.is_eval:
        names += [wording.counted(len(view.all_methods), "method")]
        names += [wording.counted(len(view.manifest.seeds), "seed")]
        names += [f"baseline: {view.baseline}"] * (len(view.all_methods) > 1)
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
        shape = f" {wording.TIMES} ".join(map(str, data.input_shape))
        parts = [f"{len(data.classes)} classes", f"inputs of {shape}"]
        main = next(
            (scope.main for scope in view.scopes if scope.main.dataset == name and scope.main.train_size),
            None,
        )
        parts += [f"trained on {wording.examples_name(view, main)}"] if main else []
        attacked = bool(protocol.threats or protocol.margins)
        parts += [f"{data.examples:,} test examples attacked"] if attacked else []
        sentences = [", ".join(parts)]
        sentences += (
            [f"ε is in {data.eps_unit}"] if {*protocol.threats, *protocol.margins} & set(NORMS) else []
        )
        sentences += [f"Constraints on columns: {data.table.summary()}"] if data.table and attacked else []
        sentences.append(f"Fingerprints: test {data.test[:12]}, sample {data.sample[:12]}.")
        found.append((f"Data: {name}", ". ".join(sentences)))
    scaled = any(data.table and data.table.scaled for data in manifest.datasets.values())
    suite = f"{', '.join(protocol.suite)} (fingerprint {protocol.suite_fingerprint[:12]})"
    threats = (
        f"{wording.threat_name(view, norm)} at {', '.join(map(format_eps, values))}"
        for norm, values in protocol.threats.items()
        if values and norm not in view.members
    )
    found += [
        ("Threats", "; ".join(threats)),
        ("Input range", "" if scaled else "{:g} to {:g}".format(*protocol.bounds)),
        ("Attack suite", suite if {*protocol.threats, *protocol.margins} & set(NORMS) else ""),
        ("Seeds", ", ".join(map(str, manifest.seeds))),
        ("Device", manifest.device),
        ("Versions", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())),
        ("Started as", manifest.command * (not view.is_eval)),
    ]
    return [(name, text) for name, text in found if text]


def _yaml(config: dict[str, Any]) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = None
    writer.representer.sort_base_mapping_type_on_output = False  # the first method is the baseline
    writer.dump(config, text)
    return text.getvalue()
