"""The `crispseg` command: its table of subcommands, and its exit codes."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from pydantic import ValidationError

from crispseg.models.errors import CrispsegError
from crispseg.service.cli.arguments.evaluate import EvaluateArguments
from crispseg.service.cli.arguments.files import PropagateArguments, RefineArguments, SegmentArguments
from crispseg.service.cli.arguments.serve import ServeArguments, ServeRayArguments
from crispseg.service.cli.arguments.train import TrainArguments
from crispseg.service.cli.parser import CommandArguments, add_arguments, build_arguments
from crispseg.service.errors import format_validation_errors

# argparse itself exits with 2 for an unknown or missing argument.
EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130


@dataclass(frozen=True)
class Command:
    """A subcommand.

    Attributes:
        module_name: a module in this package, imported on use. Its `run(arguments)` raises a `CrispsegError` to fail.
        examples: the arguments of each command line that its help shows.
    """

    arguments_model: type[CommandArguments]
    module_name: str
    description: str
    examples: Sequence[str]


COMMANDS = {
    "serve": Command(
        ServeArguments,
        "serve",
        "run the HTTP server; each option is also a CRISPSEG_* variable",
        ["--port 8000", "--model my-model/ --model dinov2s-fcn --device cuda:1"],
    ),
    "serve-ray": Command(
        ServeRayArguments,
        "serve_ray",
        "run the HTTP server as Ray Serve replicas",
        ["--min-replicas 1 --max-replicas 4"],
    ),
    "segment": Command(
        SegmentArguments,
        "segment",
        "write a mask for each image, without a server",
        ["images/ --out masks/", "photo.jpg --out cutouts/ --format cutout --classes person"],
    ),
    "refine": Command(
        RefineArguments,
        "refine",
        "refine existing predictions with the CRF, without a server",
        ["images/ --masks masks/ --out refined/", "photo.jpg --logits photo.npy --out refined/"],
    ),
    "propagate": Command(
        PropagateArguments,
        "propagate",
        "complete a few strokes on each image to a full mask, without a server",
        ["photo.jpg --scribbles strokes.png --out masks/", "images/ --scribbles strokes/ --ignore 255 --out masks/"],
    ),
    "train": Command(
        TrainArguments,
        "train",
        "train a model on your own images and masks",
        ["data/ --classes background,leaf,stem --out my-model/"],
    ),
    "eval": Command(
        EvaluateArguments,
        "evaluate",
        "measure a model's mIoU, with and without the CRF",
        ["data/ --model my-model/", "data/ --model my-model/ --split test --json"],
    ),
}


def parse_command_line(argv: Sequence[str] | None) -> tuple[Command, CommandArguments]:
    """Return the subcommand that `argv` names, and its arguments.

    Raises:
        SystemExit: after printing the help or the version, or the usage if an argument is unknown or missing.
        UsageError: if an option or an environment variable has an invalid value.
    """
    parser = argparse.ArgumentParser(
        prog="crispseg",
        description="Image segmentation with an FCN and a dense CRF.",
        epilog="`crispseg COMMAND --help` shows a command's options and examples.",
    )
    parser.add_argument("--version", action="version", version=f"crispseg {version('crispseg')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.description,
            description=command.description,
            epilog="examples:" + "".join(f"\n  crispseg {name} {example}" for example in command.examples),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_arguments(subparser, command.arguments_model)
    namespace, unknown_arguments = parser.parse_known_args(argv)
    if unknown_arguments:
        parser.error(f"unknown argument {unknown_arguments[0]!r}: see `crispseg {namespace.command} --help`")
    command = COMMANDS[namespace.command]
    return command, build_arguments(command.arguments_model, vars(namespace))


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (by default, the process's), and return the exit code."""
    if not sys.stderr.isatty():
        # `transformers` and the hub's client read this when they are imported, also in child processes.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        command, arguments = parse_command_line(argv)
        importlib.import_module(f"crispseg.service.cli.{command.module_name}").run(arguments)
    except ValidationError as error:
        message = format_validation_errors(error.errors())
    except (CrispsegError, OSError) as error:
        message = str(error)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    else:
        return EXIT_SUCCESS
    print(f"crispseg: {message}", file=sys.stderr)
    return EXIT_FAILURE


if __name__ == "__main__":
    sys.exit(main())
