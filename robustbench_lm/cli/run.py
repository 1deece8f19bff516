"""`run-bench run`."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from robustbench_lm.cli.shared import device_option, out_option, show_outcome, store_option
from robustbench_lm.errors import BenchError

if TYPE_CHECKING:
    from robustbench_lm.study.dry_run import DryRun
    from robustbench_lm.study.run import ShardResult


@click.command()
@click.argument("config", metavar="PRESET|FILE")
@out_option
@store_option
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a key, as in train.epochs=5."
)
@device_option
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Processes in all.  [default: one per core up to 8, or one to four per GPU]",
)
@click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
@click.option("--shard", metavar="I/N", help="Do only part I of N. The last to end writes the run folder.")
@click.option(
    "--save-every",
    type=click.FloatRange(0),
    default=30,
    metavar="SECONDS",
    help="How often a training saves its state, to resume from.  [default: 30]",
)
@click.option(
    "--dry-run", is_flag=True, help="Show what is cached, what remains and about how long it takes."
)
def run(config: str, shard: str | None, dry_run: bool, **options: Any) -> None:
    """Train, attack and compare the methods of a preset or YAML file.

    Running it again resumes it. The word `run` may be left out.
    """
    from robustbench_lm.config import load_config
    from robustbench_lm.engines import Shard, check_device_name, keep_freed_memory

    # Most mistakes show here, before the wait for torch.
    load_config(config, options["overrides"])
    check_device_name(options["device"])
    part = str(Shard() if shard is None else Shard.parse(shard))
    keep_freed_memory()
    with _without_collection():
        from robustbench_lm.study import dry_run as dry
        from robustbench_lm.study import run as study

    if dry_run:
        _show_dry_run(
            dry.dry_run(config, store=options["store"], overrides=options["overrides"], shard=part), options
        )
    elif shard is None:
        show_outcome(study.run(config, progress=True, **options))
    else:
        _show_shard(part, study.run_shard(config, part, progress=True, **options))


@contextmanager
def _without_collection() -> Iterator[None]:
    """Keep the garbage collector away from torch's import, whose many objects live for ever."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _show_dry_run(dry_run: DryRun, options: dict[str, Any]) -> None:
    from robustbench_lm.study.estimate import estimate_study
    from robustbench_lm.study.progress import clock

    click.echo(f"{dry_run.name}: {dry_run.trials} trials")
    for stage, (cached, total) in dry_run.stages.items():
        click.echo(f"  {stage:<11}{cached:>6} cached{total - cached:>7} remaining")
    if (dry_run.trainings or dry_run.evaluations) and not options["scheduler"]:
        seconds, workers = estimate_study(
            dry_run.trainings, dry_run.evaluations, options["device"], options["workers"]
        )
        click.echo(
            f"Estimated time: {clock(seconds)} ({seconds:,.0f} s) on {workers} worker{'s' * (workers > 1)}."
        )


def _show_shard(shard: str, result: ShardResult) -> None:
    click.echo(
        f"Shard {shard}: {result.trials - len(result.failures)} of its {result.trials} trials are done."
    )
    if result.run:
        show_outcome(result.run)
        return
    for failure in result.failures:
        click.echo("Failed: {method}, seed {seed}: {reason}".format_map(failure))
    click.echo(
        f"The study still lacks {result.outstanding} trials. The shard that completes it writes the run folder; "
        "so does this command without --shard, after doing whatever is left."
    )
    if result.failures:
        click.get_current_context().exit(BenchError.exit_code)
