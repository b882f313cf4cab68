"""`pdtrain run`."""

from pathlib import Path
from typing import Annotated

import typer

commands = typer.Typer()

TAKES_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}


@commands.command(context_settings=TAKES_OVERRIDES)
def run(context: typer.Context, config: Annotated[Path, typer.Argument(help="A YAML or JSON file.")]) -> None:
    """Start, resume or finish the run that CONFIG describes. --key value overrides any key."""
    from trainer.config.load import load_arguments

    args = load_arguments(config, context.args)

    from trainer.tasks.run import run_task

    run_task(args)
