"""The baseline of Section VII: a Fourier series for log Q, by maximum likelihood."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import fft, linalg, special

Array = NDArray[np.float64]


def fit_fourier_series(
    counts: Array, cutoffs: Iterable[int]
) -> Iterator[tuple[int, Array]]:
    """Yield each increasing cutoff with its log density, on the periodic [0, 1].

    Stops at the first cutoff with no maximum that double precision can reach. There
    is none at all unless more cells are occupied than the cutoff.
    """
    log_density = np.zeros(len(counts))
    for cutoff in cutoffs:
        if cutoff >= np.count_nonzero(counts):
            return
        fitted = _maximize_likelihood(counts / counts.mean(), cutoff, log_density)
        if fitted is None:
            return
        log_density = fitted
        yield cutoff, log_density


def _maximize_likelihood(
    histogram: Array, cutoff: int, log_density: Array
) -> Array | None:
    """Newton's method. In the Fourier basis the Hessian is a Toeplitz matrix."""
    cells = len(histogram)
    observed = fft.rfft(histogram)[: cutoff + 1]
    for _ in range(60):
        density = np.exp(log_density)
        moments = fft.rfft(density)
        gradient = observed - moments[: cutoff + 1]
        if np.abs(gradient).max() < 1e-7 * cells:
            return log_density
        two_sided_gradient = np.concatenate([gradient[:0:-1].conj(), gradient])
        modes = linalg.solve_toeplitz(moments[: 2 * cutoff + 1], two_sided_gradient)
        step = fft.irfft(modes[cutoff:], cells, norm="forward")
        for step_size in 0.5 ** np.arange(30):
            trial = log_density + step_size * step
            trial -= special.logsumexp(trial) - np.log(cells)
            if histogram @ (trial - log_density) > -1e-12 * cells:
                break
        else:
            return None
        log_density = trial
    return None
