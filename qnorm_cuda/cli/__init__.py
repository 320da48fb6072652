"""The `qnorm-cuda` command: parsing and printing, a file a subcommand."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from ..messages import UsageError
from ..workflows.interrupts import Stopped
from . import compare, demo, doctor, evaluate, reproduce, train
from .common import join_sizes

COMMANDS = (demo, evaluate, compare, train, reproduce, doctor)


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack ε or ℓ∞
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="qnorm-cuda", description="Robustness between the average and the worst case."
    )
    commands = parser.add_subparsers(title="commands", required=True)
    for module in COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(join_sizes(sys.argv[1:] if argv is None else argv))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return arguments.run(arguments)
    except (UsageError, Stopped) as error:
        print(f"qnorm-cuda: {error}", file=sys.stderr)
        return error.exit_code if isinstance(error, Stopped) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would try the pipe again at exit
        sys.stdout = io.StringIO()
        return 141


def show_warning(message: Warning | str, *place: object, **more: object) -> None:
    print(f"qnorm-cuda: warning: {message}", file=sys.stderr)
