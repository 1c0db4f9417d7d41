"""Run benchmarks and print one Markdown table: `python -m benchmarks [NAME]… [--scale 10]`."""

import importlib
import os
import tempfile
from pathlib import Path

import click

from artifactstore import Store

NAMES = (
    "store",
    "packing",
    "scoring",
    "long_rows",
    "published",
    "quantised",
    "tasks.equal",
    "tasks.resuming",
    "tasks.zero_shot",
    "tasks.mmlu",
    "tasks.gsm8k",
    "tasks.commands",
    "slices",
    "chess",
    "activations",
    "generate",
    "greedy",
    "shapes.shots",
    "shapes.samples",
    "shapes.even_samples",
    "fleet",
    "hub",
    "s3",
    "commands",
    "results",
    "gpu",
)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--scale", default=1, show_default=True, help="How many times the usual size the inputs are.")
def main(names: tuple[str, ...], scale: int) -> None:
    """Time artstore beside its peers. Run it on an otherwise idle machine."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled, as the peers are
    print("| Work | artstore | Peer | Ratio | Target |\n|---|---|---|---|---|")
    for name in names or NAMES:
        with tempfile.TemporaryDirectory(prefix="artstore-benchmark-") as work:
            os.environ["ARTSTORE_KEY"] = str(Store(create=False).keys.new(Path(work, "throwaway-key")).file)
            for line in importlib.import_module(f"benchmarks.{name}").run(Path(work), scale):
                print(line, flush=True)


main()
