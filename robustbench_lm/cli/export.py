"""`run-bench export`."""

from pathlib import Path

import click

from robustbench_lm.cli.shared import plugin_option
from robustbench_lm.errors import InputError


@click.command()
@click.argument("checkpoint", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The .pt2 file.  [default: beside the checkpoint]",
)
@plugin_option
def export(checkpoint: Path, out: Path | None, plugins: tuple[Path, ...]) -> None:
    """Turn a checkpoint that `run` wrote into a file that plain torch loads."""
    out = out or checkpoint.with_suffix(".pt2")
    if out.suffix != ".pt2":
        raise InputError(f"--out must end in .pt2, which {out} does not")
    from robustbench_lm.models.exported import export_checkpoint
    from robustbench_lm.plugins import load_plugins

    load_plugins(plugins)
    input_spec = export_checkpoint(checkpoint, out)
    values, schema = "values in [0, 1]", input_spec.origin and input_spec.origin.schema
    if schema:
        inputs = [
            f"{c.name}={k}" if c.categories else c.name
            for c, _ in schema.placed()
            for k in c.categories or [""]
        ]
        values = f"features as the table has them, with NaN for a missing one: {', '.join(inputs)}"
    names = [name for name, *_ in input_spec.outputs]
    click.echo(f"Wrote {out}. Load it with torch.export.load({str(out)!r}).module()")
    click.echo(f"It takes float32 [N, {', '.join(map(str, input_spec.shape or ()))}]: {values}.")
    click.echo(f"It gives logits for: {', '.join(names[:20])}{', ...' * (len(names) > 20)}")
