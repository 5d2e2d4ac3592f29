"""The command line: ``python -m comparisons NAME``.

A study is a module listed in ``STUDIES`` with two functions::

    def add_arguments(parser: argparse.ArgumentParser) -> None: ...  # optional
    def run(args: argparse.Namespace, executor: Executor) -> Report: ...

Its docstring is its ``--help`` and states its criteria. ``args.quick`` and
``args.seed`` are always defined. A study calls ``args.error(message)`` on bad options.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

# Each study's module and what it measures. Only the chosen one is imported.
STUDIES = {
    "hmc": "the backend against NUTS on real data; with --sweep, on many models",
    "exact": "each evidence method against exact answers",
    "calibration": "simulation-based calibration of NUTS and the backend",
    "paper": "Figs. 1 to 6 and Section VII of Nemenman and Bialek",
    "sampling": "the PyMC distributions against hand-written models and HSGP",
    "accuracy": "pmf.fit against other density estimators",
    "columns": "pmf.fit on 1223 real columns, with all their ties",
    "conditional": "fit_groups and fit_conditional against other estimators",
    "joint": "pmf.fit_joint against other estimators in two dimensions",
    "latent": "the population behind any likelihood, against other estimators",
    "prior": "pmf.create_prior on known posteriors, and updating in batches",
    "coverage": "whether pmf.fit's intervals have their nominal coverage",
    "speed": "the time of each public call, against other libraries",
}


def parse_non_negative_int(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must not be negative, got {text}")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="run a reduced version of the study")
    add("--seed", type=parse_non_negative_int, default=0, help="default: 0")
    add(
        "--output",
        type=Path,
        default=Path("results"),
        metavar="DIR",
        help="tables and figures go in a subdirectory of DIR (default: results)",
    )
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--workers",
        type=parse_non_negative_int,
        default=0,
        help="processes (default: all cores)",
    )
    add_exclusive(
        "--dask", metavar="ADDRESS", help="run on this Dask scheduler instead"
    )


def main(argv: Sequence[str] | None = None) -> int:
    """Run one study. The exit status is 1 if one of its criteria fails."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="python -m comparisons",
        description="Seeded studies of pmfield. Each writes tables and figures, "
        "and exits with status 1 if one of its criteria fails.",
    )
    commands = parser.add_subparsers(dest="study", required=True, metavar="NAME")
    for name, summary in STUDIES.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name in argv[:1]:
            study = import_module(f"comparisons.{name}")
            command.description = study.__doc__
            command.set_defaults(error=command.error)
            add_common_arguments(command)
            if hasattr(study, "add_arguments"):
                study.add_arguments(command)
    args = parser.parse_args(argv)

    from comparisons.executor import Executor

    checkpoint_directory = args.output / ".unfinished" / args.study
    executor = Executor(args.seed, checkpoint_directory, args.workers, args.dask)
    try:
        report = study.run(args, executor)
    except KeyboardInterrupt:
        print("\nInterrupted. Rerun the command to resume.", file=sys.stderr)
        return 130
    output_directory = args.output / (report.name + ("-quick" if args.quick else ""))
    report.save(output_directory)
    executor.delete_checkpoints()
    print(f"{report}\n\nTables and figures are in {output_directory}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    # The matrices are small and the runs are parallel. Set before NumPy loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PMFIELD_INTERPRET", "0")  # Studies time compiled code.
    sys.exit(main())
