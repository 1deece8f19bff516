"""`run-bench store`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from robustbench_lm.cli.shared import store_option
from robustbench_lm.errors import InputError

if TYPE_CHECKING:
    from robustbench_lm.store.cleanup import StoredFile


@click.group("store")
def store_command() -> None:
    """See how much space the store takes, and free some."""


@store_command.command()
@store_option
def size(store: Path | None) -> None:
    """Show the store's files and their size, by kind."""
    from robustbench_lm.store import DEFAULT_STORE, cleanup

    records = cleanup.existing_store(store or DEFAULT_STORE)
    found = list(cleanup.stored_files(records))
    click.echo(records.root)
    for kind in ("trainings", "evaluations", "unfinished"):
        click.echo(f"  {kind:<13}{_amount([entry for entry in found if entry.kind == kind])}")
    click.echo(f"  {'total':<13}{_amount(found)}")


@store_command.command()
@store_option
@click.option(
    "--keep", multiple=True, metavar="PRESET|FILE", help="Remove what this does not use. Repeatable."
)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a key of each --keep.")
@click.option(
    "--unused-for", type=click.FloatRange(0), metavar="DAYS", help="Remove what no run has used for so long."
)
@click.option("--dry-run", is_flag=True, help="Show what would be removed, and remove nothing.")
@click.option("--yes", is_flag=True, help="Do not ask before removing finished work.")
def prune(
    store: Path | None,
    keep: tuple[str, ...],
    overrides: tuple[str, ...],
    unused_for: float | None,
    dry_run: bool,
    yes: bool,
) -> None:
    """Remove damaged and leftover files, and on request finished work.

    With both --keep and --unused-for, only what meets both conditions is removed. Run folders are complete
    without the store, and stay as they are.
    """
    from robustbench_lm.store import DEFAULT_STORE, cleanup

    if overrides and not keep:
        raise InputError("--set changes the configs given with --keep, and there are none")
    records, keys = cleanup.existing_store(store or DEFAULT_STORE), None
    if keep:
        from robustbench_lm.study.dry_run import needed_keys

        keys = {key for config in keep for key in needed_keys(config, overrides)}
    pruning = cleanup.plan_pruning(records, keep=keys, unused_days=unused_for)
    click.echo(f"Damaged or left over: {_amount(pruning.waste)}")
    click.echo(f"No longer wanted:     {_amount(pruning.unwanted)}")
    if pruning.unwanted and not (yes or dry_run or _confirmed()):
        raise InputError(
            "nothing was removed. That work would have to be done again; add --yes to remove it."
        )
    if not dry_run:
        cleanup.remove([*pruning.waste, *pruning.unwanted])
    click.echo("Nothing was removed." if dry_run or not (pruning.waste or pruning.unwanted) else "Removed.")


def _confirmed() -> bool:
    try:
        return sys.stdin.isatty() and click.confirm("Remove them?")
    except click.Abort:  # its exit code would mean a regression
        return False


def _amount(found: Sequence[StoredFile]) -> str:
    count = sum(entry.size for entry in found)
    scale, unit = (1e9, "GB") if count >= 1e9 else (1e6, "MB") if count >= 1e6 else (1e3, "kB")
    return f"{len(found):>7,} files {count / scale:>7.1f} {unit}"
