"""`pdtrain`: parse, call, print. Modules here import Paddle only inside the commands that need it."""

import sys

import typer

from checkpoint.errors import CheckpointError, FolderBusy, NewerFormat, NotACheckpoint
from trainer import PADDLE_MISSING
from trainer.cli import apply, derive, drill, inspection, run
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, ConfigError, TrainingError
from trainer.logs import logger, setup_logging
from trainer.runtime.cpu import prefer_fast_kernels
from trainer.runtime.process import die_with_launcher
from trainer.runtime.stop import mark_command_start

app = typer.Typer(
    help="Train PaddlePaddle models so that an interruption changes nothing.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (run, apply, drill, inspection, derive):
    app.add_typer(module.commands)


def main() -> None:
    setup_logging()
    die_with_launcher()
    prefer_fast_kernels()
    mark_command_start()
    try:
        app(prog_name="pdtrain")
    except (ConfigError, NotACheckpoint, NewerFormat, FolderBusy) as error:
        logger.error("%s", error)
        sys.exit(EXIT_BAD_INPUT)
    except (CheckpointError, TrainingError, OSError) as error:
        logger.error("%s", error)
        sys.exit(EXIT_FAILED)
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        logger.error(PADDLE_MISSING)
        sys.exit(EXIT_BAD_INPUT)
