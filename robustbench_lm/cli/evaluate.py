"""`run-bench eval`."""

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
from robustbench_lm.errors import InputError, located
from robustbench_lm.threat import NORMS, parse_number


def _numbers(_context: click.Context, option: click.Parameter, text: str | None) -> tuple[float, ...]:
    words = (text or "").replace(",", " ").split()
    with located(option.opts[0]):
        # `0,03` would otherwise be read as the two numbers 0 and 3.
        if (text and re.search(r"(?<![\d./])\d+,0\d", text)) or (
            option.name == "eps" and re.fullmatch(r"0,\d+", text or "")
        ):
            raise InputError(f"write decimals with a point, not as in {text!r}; commas separate values")
        return tuple(map(parse_number, words))


@click.command("eval")
@click.argument("model")
@click.option(
    "--data", required=True, help="A built-in data set, or an .npz with x and y (or x_test and y_test)."
)
@click.option(
    "--data-root", type=FOLDER, metavar="DIR", help="A folder with a copy of the built-in data set."
)
@click.option("--norm", type=click.Choice(NORMS, case_sensitive=False), default="linf", show_default=True)
@click.option("--eps", callback=_numbers, metavar="LIST", help="Budgets, as in 0.05,8/255.")
@click.option(
    "--weights", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="A safetensors file."
)
@click.option(
    "--suite",
    multiple=True,
    default=["standard"],
    show_default=True,
    help="A suite, YAML file or attack. Repeatable.",
)
@click.option(
    "--examples", type=click.IntRange(1), metavar="N", help="A fixed sample of the test set.  [default: all]"
)
@click.option("--margins", is_flag=True, help="Also find each example's distance to the boundary.")
@click.option(
    "--mean", callback=_numbers, metavar="LIST", help="Subtracted from each channel before the model."
)
@click.option("--std", callback=_numbers, metavar="LIST", help="Each channel is then divided by this.")
@click.option(
    "--bounds",
    callback=_numbers,
    default="0,1",
    show_default=True,
    metavar="LOW,HIGH",
    help="The inputs' range.",
)
@click.option("--batch-size", type=click.IntRange(1), metavar="N", help="[default: by the size of an input]")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the attacks.  [default: 0]")
@plugin_option
@out_option
@store_option
@device_option
def eval_command(out: Path | None, store: Path | None, device: str, **options: Any) -> None:
    """Attack and audit one model.

    MODEL is file.py:function or package.module:function, which returns a torch.nn.Module, or a checkpoint
    that `run` wrote.
    """
    from robustbench_lm.runner import Assessment, assess

    command = shlex.join(["run-bench", *sys.argv[1:]])
    show_outcome(
        assess(Assessment(**options), command=command, out=out, store=store, device=device, progress=True)
    )
