"""`run-bench eval`."""

import csv
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from robustbench_lm.cli.shared import (
    FOLDER,
    device_option,
    out_option,
    plugin_option,
    show_outcome,
    store_option,
)
from robustbench_lm.errors import MAX_WHOLE, InputError, located
from robustbench_lm.threat import NORMS, parse_number


def _numbers(_context: click.Context, option: click.Parameter, text: str | None) -> tuple[float, ...]:
    words = (text or "").replace(",", " ").split()
    with located(option.opts[0]):
        # `0,03` would otherwise be read as the two numbers 0 and 3.
        if (text and re.search(r"(?<![\d./])\d+,0\d", text)) or (
            option.name in ("eps", "threats") and re.fullmatch(r"0,\d+", text or "")
        ):
            raise InputError(f"write decimals with a point, not as in {text!r}; commas separate values")
        return tuple(map(parse_number, words))


def _threats(
    context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> tuple[tuple[str, tuple[float, ...]], ...]:
    found = []
    for text in texts:
        name, _, levels = text.partition("=")
        if not (numbers := _numbers(context, option, levels)):
            raise InputError(f"--threat: write NAME=LEVELS, as in rotation=10,30, not {text!r}")
        found.append((name.strip(), numbers))
    return tuple(found)


def _whole(_context: click.Context, option: click.Parameter, number: int | None) -> int | None:
    if number is not None and number > MAX_WHOLE:
        raise InputError(f"{option.opts[0]}: {number} is beyond the limit of {MAX_WHOLE}")
    return number


def _size(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"(\d{1,9})(?:\s*[x,]\s*(\d{1,9}))?", text.strip().lower())):
        raise InputError(f"--image-size: expected 224, or height and width as in 96x128, not {text!r}")
    return int(sides[1]), int(sides[2] or sides[1])


def _groups(
    _context: click.Context, option: click.Parameter, texts: tuple[str, ...]
) -> tuple[tuple[str, ...], ...]:
    rows = csv.reader((" ".join(text.splitlines()) for text in texts), skipinitialspace=True)
    groups = tuple(tuple(filter(None, map(str.strip, row))) for row in rows)
    if () in groups:
        raise InputError(f"{option.opts[0]}: name at least one column")
    return groups


def _columns(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return sum(_groups(context, option, texts), ())


def _duration(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number = r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*"
    units = rf"(?:{number}h\s*)?(?:{number}m(?:in)?\s*)?(?:{number}s?)?"
    parts = found.groups() if (found := re.fullmatch(units, text.strip().lower())) else ("0",) * 3
    if not (seconds := sum(float(part or 0) * unit for part, unit in zip(parts, (3600, 60, 1), strict=True))):
        raise InputError(f"--time-limit: expected a time above 0, such as 90s, 10m or 1h30m, not {text!r}")
    return seconds


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("eval")
@click.argument("model")
@click.option(
    "--data",
    required=True,
    help="An .npz, a CSV, Excel or Parquet table of features or image paths, a folder of images by class, "
    "or a built-in data set.",
)
@click.option(
    "--data-root", type=FOLDER, metavar="DIR", help="A folder with a copy of the built-in data set."
)
@click.option(
    "--classes",
    metavar="NAMES",
    help="The classes in the order of the model's outputs (cat,dog), pairs (cat=3,dog=5), "
    "a .txt or .json file of either, `sorted` or `imagenet`.",
)
@click.option("--label", metavar="COLUMN", help="A table's label column.  [default: label]")
@click.option("--ignore", multiple=True, metavar="COLUMN", help="A column that is no feature. Repeatable.")
@click.option(
    "--fixed", multiple=True, callback=_columns, metavar="COLUMNS", help="Columns that cannot change."
)
@click.option(
    "--integer", multiple=True, callback=_columns, metavar="COLUMNS", help="Columns of whole numbers."
)
@click.option(
    "--continuous",
    multiple=True,
    callback=_columns,
    metavar="COLUMNS",
    help="Columns that can take any value, although the table's are whole.",
)
@click.option(
    "--categorical",
    multiple=True,
    callback=_groups,
    metavar="COLUMNS",
    help="One column of categories, or the columns of one one-hot group. Repeatable.",
)
@click.option(
    "--train-data",
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE",
    help="The training table, whose ranges are the unit of eps.",
)
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="For two classes: the probability from which the model answers the second.  [default: as it predicts]",
)
@click.option(
    "--image-size",
    callback=_size,
    metavar="N|HxW",
    help="For a folder.  [default: the model's, else the images']",
)
@click.option(
    "--channels", type=click.Choice([1, 3]), help="For a folder: grey or colour.  [default: likewise]"
)
@click.option("--norm", type=click.Choice(NORMS, case_sensitive=False), default="linf", show_default=True)
@click.option("--eps", callback=_numbers, metavar="LIST", help="Budgets, as in 0.05,8/255.")
@click.option(
    "--threat",
    "threats",
    multiple=True,
    callback=_threats,
    metavar="NAME=LEVELS",
    help="Any threat of `run-bench list threats`, as in rotation=10,30. Repeatable.",
)
@click.option(
    "--smooth",
    type=float,
    metavar="SIGMA",
    help="Measure the model's vote under Gaussian noise of this deviation. --certify then gives its L2 radius.",
)
@click.option(
    "--draws",
    type=click.IntRange(1),
    metavar="N",
    help="For a random model, the draws with which a vote starts; and the most for a smoothed model's certificate.  "
    "[default: 16; 100,000]",
)
@click.option("--weights", type=_FILE, help="A safetensors file, or a torch state dict or checkpoint.")
@click.option("--weights-key", metavar="KEY", help="Which weights, where the file holds several sets.")
@click.option("--surrogate", metavar="MODEL", help="A similar network that lends its gradients.")
@click.option("--surrogate-weights", type=_FILE, help="As --weights, for the surrogate.")
@click.option(
    "--suite",
    multiple=True,
    default=["standard"],
    show_default=True,
    help="A suite, YAML file or attack. Repeatable.",
)
@click.option(
    "--examples",
    type=click.IntRange(1),
    callback=_whole,
    metavar="N",
    help="A fixed sample of the test set.  [default: all]",
)
@click.option(
    "--like", type=FOLDER, metavar="DIR", help="Take this baseline's or run's examples, and its ranges."
)
@click.option(
    "--time-limit",
    callback=_duration,
    metavar="TIME",
    help="Evaluate only as many of the examples as fit in this time, such as 10m.",
)
@click.option("--dry-run", is_flag=True, help="Estimate the time from a few examples, and write nothing.")
@click.option("--margins", is_flag=True, help="Also find each example's distance to the boundary.")
@click.option(
    "--certify",
    is_flag=True,
    help="Also prove lower bounds: certified accuracy, and margin_lower per example.",
)
@click.option(
    "--exact",
    "exact_seconds",
    type=float,
    metavar="SECONDS",
    help="Decide what the bounds leave open with a MILP solver, for at most this long per example and eps. "
    "For small ReLU nets in linf; implies --certify. Trees and linear models are always solved, by default for 10 s.",
)
@click.option(
    "--mean", callback=_numbers, metavar="LIST", help="Subtracted from each channel before the model."
)
@click.option("--std", callback=_numbers, metavar="LIST", help="Each channel is then divided by this.")
@click.option(
    "--bounds",
    callback=_numbers,
    metavar="LOW,HIGH",
    help="The inputs' range. A table is then not scaled.  [default: 0,1]",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    callback=_whole,
    metavar="N",
    help="[default: by the size of an input]",
)
@click.option(
    "--seed",
    type=click.IntRange(0),
    callback=_whole,
    default=0,
    metavar="N",
    help="For the attacks.  [default: 0]",
)
@plugin_option
@out_option
@store_option
@device_option
def eval_command(out: Path | None, store: Path | None, device: str, dry_run: bool, **options: Any) -> None:
    """Attack and audit one model.

    MODEL is an .onnx, TorchScript, .pt2 or .joblib file; XGBoost's or LightGBM's own file; a checkpoint that `run`
    wrote; timm:NAME or hf:NAME; or file.py:NAME or package.module:NAME, which is or returns a torch.nn.Module, a
    function of arrays or an estimator. Python, TorchScript, .pt2 and .joblib files are code: use only those
    you trust.
    """
    from robustbench_lm.loading.options import EvalOptions
    from robustbench_lm.study.one_model import estimate_eval, run_eval
    from robustbench_lm.study.progress import clock

    if dry_run:
        examples, seconds = estimate_eval(EvalOptions(**options), store=store, device=device)
        if seconds is None:
            click.echo(f"{examples:,} examples. The result is in the store, so there is nothing to attack.")
            return
        click.echo(f"{examples:,} examples. Estimated time: {clock(seconds)} ({seconds:,.0f} s).")
        if (limit := options["time_limit"]) and limit < seconds:
            click.echo(f"About {max(1, int(examples * limit / seconds)):,} of them fit in the time limit.")
        return
    command = shlex.join(["run-bench", *sys.argv[1:]])
    run = run_eval(
        EvalOptions(**options), command=command, out=out, store=store, device=device, progress=True
    )
    for note in run.manifest.notes:
        click.echo(f"Note: {note}")
    show_outcome(run)
