"""Dense and quadrature versions of the PyMC layer, which share no code with it."""

import numpy as np
import pytensor
from arviz_stats.base import array_stats
from scipy import optimize, special

# Evaluating a small graph in Python is much quicker than compiling it.
PYTHON_MODE = pytensor.compile.Mode("py", None)
SAMPLE_OPTIONS = {"chains": 2, "cores": 1, "progressbar": False, "random_seed": 0}


def evaluate(expression):
    with np.errstate(all="ignore"):
        return pytensor.function([], expression, mode=PYTHON_MODE)()


def compile_function(inputs, outputs):
    return pytensor.function(
        inputs, outputs, mode=PYTHON_MODE, on_unused_input="ignore"
    )


def compile_flat(model, outputs):
    """Compile `outputs` as a function of one vector of all the value variables."""
    shapes = [tuple(x.type.shape) for x in model.value_vars]
    if any(None in shape for shape in shapes):
        shapes = [x.shape for x in model.initial_point().values()]
    offsets = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])[:-1]
    compiled = compile_function(model.value_vars, outputs)
    return lambda vector: compiled(
        *map(np.reshape, np.split(vector, offsets), shapes, strict=True)
    )


def normalise(field):
    cells = np.shape(field)[-1]
    return field + special.logsumexp(-field, axis=-1, keepdims=True) - np.log(cells)


def build_precision(grid, ell, order):
    cells, eye = grid.cells, np.eye(grid.cells)
    if grid.periodic:
        highest_differences = np.linalg.matrix_power(
            np.roll(eye, 1, axis=1) - eye, order
        )
    else:
        highest_differences = np.diff(eye, order, axis=0)
    result = (
        (ell / grid.width) ** (2 * order - 1)
        * highest_differences.T
        @ highest_differences
    )
    for power in range(1, 1 if grid.periodic else order):
        rows = np.diff(eye, power, axis=0) * (cells / 10) ** power
        central = rows[(len(rows) - 1) // 2 : len(rows) // 2 + 1]
        result += central.T @ central / len(central)
    return result


def compute_prior_logp(field, grid, ell, order):
    matrix = build_precision(grid, ell, order)
    eigenvalues = np.linalg.eigvalsh(matrix)[1:]
    return np.log(eigenvalues / (2 * np.pi)).sum() / 2 - field @ matrix @ field / 2


def compute_log_pdf(field, grid, x):
    """Log-linear on half cells, with a trapezium's area between two centres."""
    logs = np.pad(-normalise(field), 1, "wrap" if grid.periodic else "edge")

    def solve_edge_height(a, b):
        def compute_area_error(e):
            area = np.exp(a) * special.exprel(e - a) + np.exp(b) * special.exprel(e - b)
            return area / (np.exp(a) + np.exp(b)) - 1

        return optimize.brentq(
            compute_area_error, min(a, b) - 1, max(a, b) + 1, xtol=1e-14
        )

    heights = np.empty(2 * grid.cells + 1)
    heights[1::2] = logs[1:-1]
    heights[::2] = list(map(solve_edge_height, logs[:-1], logs[1:], strict=True))
    u = (np.asarray(x) - grid.lower) / grid.length
    return np.interp(u, np.linspace(0, 1, heights.size), heights) - np.log(grid.length)


def compute_jacobian(f, point, step=1e-5):
    """The central-difference Jacobian, one row for each input."""
    steps = step * np.eye(len(point))
    return np.array([(f(point + e) - f(point - e)) / (2 * step) for e in steps])


def compute_mcse_errors(draws, expected):
    """The distance of the means of (chain, draw, ...) from `expected`, in MCSEs."""
    series = np.moveaxis(np.asarray(draws), (0, 1), (-2, -1))
    return np.abs(series.mean(axis=(-2, -1)) - expected) / array_stats.mcse(series)
