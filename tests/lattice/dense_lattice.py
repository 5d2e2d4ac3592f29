"""The lattice model with dense matrices, sharing no code with the package."""

import numpy as np
from scipy.linalg import null_space


def build_precision(cells, periodic, order, ell):
    """Return K on the unit box, with the anchors that make an open prior proper."""
    eye = np.eye(cells)
    if periodic:
        differences = np.linalg.matrix_power(np.roll(eye, 1, axis=1) - eye, order)
    else:
        differences = np.diff(eye, order, axis=0)
    matrix = (ell * cells) ** (2 * order - 1) * differences.T @ differences
    anchors = [] if periodic else [(1, 10.0), (2, 100.0)][: order - 1]
    for derivative, sd in anchors:
        rows = np.diff(eye, derivative, axis=0) * cells**derivative / sd
        central = rows[[(len(rows) - 1) // 2, len(rows) // 2]]
        matrix += central.T @ central / 2
    return matrix


def solve(counts, periodic, order, ell):
    """Return Q_cl, the Laplace evidence and the covariance of the field."""
    cells, size = counts.size, counts.sum()
    matrix, field = build_precision(cells, periodic, order, ell), np.zeros(cells)
    for _ in range(300):
        weights = size / cells * np.exp(-field)
        hessian = matrix + np.diag(weights)
        step = np.linalg.solve(hessian, weights - counts - matrix @ field)
        field += step / max(1, -step.min())
    action = field @ matrix @ field / 2 + counts @ field + weights.sum()
    modes = null_space(np.ones((1, cells)))
    log_determinant_ratio = np.linalg.slogdet(modes.T @ matrix @ modes).logabsdet
    log_determinant_ratio -= np.linalg.slogdet(hessian).logabsdet
    log_evidence = size - action + (log_determinant_ratio + np.log(size / cells)) / 2
    return np.exp(-field), log_evidence, np.linalg.inv(hessian)
