"""`run-bench run`."""

from pathlib import Path

import click

from robustbench_lm.cli.shared import device_option, out_option, show_outcome, store_option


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
    help="Processes.  [default: one per core up to 8, or per GPU]",
)
@click.option("--dry-run", is_flag=True, help="Show what is cached and what remains, and do nothing.")
def run(
    config: str,
    out: Path | None,
    store: Path | None,
    overrides: tuple[str, ...],
    device: str,
    workers: int | None,
    dry_run: bool,
) -> None:
    """Train, attack and compare the methods of a preset or YAML file.

    Running it again resumes it. The word `run` may be left out.
    """
    from robustbench_lm.config import load_config

    load_config(config, overrides)  # most mistakes show here, before the wait for torch
    from robustbench_lm import runner

    if not dry_run:
        show_outcome(
            runner.run(
                config,
                out=out,
                store=store,
                overrides=overrides,
                device=device,
                workers=workers,
                progress=True,
            )
        )
        return
    outlook = runner.outlook(config, store=store, overrides=overrides)
    click.echo(f"{outlook.name}: {outlook.trials} trials")
    for stage, (cached, total) in outlook.stages.items():
        click.echo(f"  {stage:<11}{cached:>6} cached{total - cached:>7} remaining")
