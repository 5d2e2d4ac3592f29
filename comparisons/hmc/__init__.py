"""Fit real data with the backend and with NUTS, and compare the two.

Both sides use the same lattice model and the same hyperprior on ell. Seven
approximations are compared with the chain, each with its Monte Carlo error:

  Q_cl            the saddle at ell*, against the posterior mean
  Q_est           the backend's posterior mean, averaged over ell
  one-loop band   the 90% band of the Gaussian about Q_cl
  drawn band      the 90% band of the backend's joint draws
  ell*            the evidence lost at ell*, on the curve that the chain implies
  ell, laplace    the posterior of ell from the one-loop evidence
  ell, corrected  the same from the corrected evidence

The criteria: the chain passes ArviZ's diagnostics, and "Q_est", "drawn band" and
"ell, corrected" are within tolerance of it. The others are measured, not required.

--sweep does this for N from 10 to 100,000, 16 to 256 cells, orders 1 to 3, periodic
and open, on prior draws and real data, and maps where each approximation holds. At
least 90% of its chains must pass; the others are not used.
"""

import argparse
from typing import Any

from comparisons.datasets import DATASETS
from comparisons.executor import Executor
from comparisons.hmc import single, sweep
from comparisons.report import Report

DEFAULTS: dict[str, Any] = {"data": "coal", "cells": 32, "order": 1, "periodic": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", choices=DATASETS, help="default: coal")
    add("--cells", type=int, metavar="G", help="from 8 to 1024 (default: 32)")
    add("--order", type=int, choices=[1, 2, 3], help="default: 1")
    add("--periodic", action="store_true", default=None, help="use a periodic grid")
    add("--sweep", action="store_true", help="fit many models instead of one")


def run(args: argparse.Namespace, executor: Executor) -> Report:
    model_options = {
        k: v for k, v in vars(args).items() if k in DEFAULTS and v is not None
    }
    if args.sweep:
        if model_options:
            args.error(
                f"--sweep chooses its own models: drop --{', --'.join(model_options)}"
            )
        return sweep.run(args.quick, executor)
    if not 8 <= model_options.get("cells", 8) <= 1024:
        args.error(f"--cells must be from 8 to 1024, not {args.cells}")
    return single.run(args.quick, args.seed, **DEFAULTS | model_options)
