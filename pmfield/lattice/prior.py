"""Random densities from the prior."""

import numpy as np

from pmfield.core.grid import Grid
from pmfield.core.prior import build_paper_prior, compute_log_prior_variance
from pmfield.kernels.compile import Array
from pmfield.kernels.field.chain import allocate_factor, draw_fields, factorise
from pmfield.kernels.field.prior import build_chain
from pmfield.validation import (
    RandomState,
    as_draw_count,
    as_order,
    as_scale,
    as_whole_number,
)


def prior_draws(
    grid: Grid,
    ell: float,
    order: int = 1,
    size: int | None = None,
    random_state: RandomState = None,
) -> Array:
    """Draw densities from the lattice prior (Eq. 3 of Nemenman and Bialek).

    Parameters
    ----------
    grid : Grid
        The G cells.
    ell : float
        The smoothness scale, in the units of the grid.
    order : {1, 2, 3}
        The derivative of the field that the prior penalises.
    size : int, optional
        The number of densities. By default there is one, without a leading axis.
    random_state : int or numpy.random.Generator, optional
        The source of randomness.

    Returns
    -------
    ndarray, shape (G,) or (size, G)
        The density in each cell.

    Examples
    --------
    >>> densities = pmf.prior_draws(pmf.Grid(0, 2, 64), 0.4, size=3, random_state=0)
    >>> densities.mean(axis=1).round(6)
    array([0.5, 0.5, 0.5])
    """
    order = as_order(order, grid.cells)
    scale = as_scale(ell) / grid.length
    chain = build_chain(
        build_paper_prior(grid, order, grid.length),
        compute_log_prior_variance(scale, order),
    )
    # A unit weight on one cell fixes the constant mode, and changes no difference.
    factor = allocate_factor(chain)
    factorise(chain, np.eye(1, grid.cells)[0], factor)
    fields = _draw_noise(size, grid.cells, random_state)
    draw_fields(chain, factor, fields)
    return _normalise_fields(fields, grid, size)


def fourier_draws(
    grid: Grid,
    ell: float,
    eta: float,
    cutoff: int,
    size: int | None = None,
    random_state: RandomState = None,
) -> Array:
    """Draw densities from the Fourier series of Eq. 9 of Nemenman and Bialek.

    Parameters
    ----------
    grid : Grid
        G equal cells, at whose centres the series is evaluated.
    ell : float
        The smoothness scale, in the units of the grid.
    eta : float
        The order of the penalised derivative: any real number from 0 up.
    cutoff : int
        The highest wavenumber, from 1 to G // 2.
    size : int, optional
        The number of densities. By default there is one, without a leading axis.
    random_state : int or numpy.random.Generator, optional
        The source of randomness.

    Returns
    -------
    ndarray, shape (G,) or (size, G)
        The density in each cell.

    Examples
    --------
    >>> grid = pmf.Grid(0, 1, 64, periodic=True)
    >>> pmf.fourier_draws(grid, 0.2, eta=0.8, cutoff=20, size=3, random_state=0).shape
    (3, 64)
    """
    scale = as_scale(ell) / grid.length
    if not (np.ndim(eta) == 0 and 0 <= eta < np.inf):
        raise ValueError(f"eta must be one finite number >= 0, not {eta!r}.")
    cutoff = as_whole_number(cutoff, "cutoff", 1, grid.cells // 2)
    if not grid.is_uniform:
        raise ValueError("A Fourier series needs a grid of equal cells.")
    k = np.arange(1, cutoff + 1)
    sd = np.sqrt(2 * scale) * (2 * np.pi * k * scale) ** -float(eta)
    noise = _draw_noise(size, grid.cells, random_state)
    modes = np.zeros((len(noise), grid.cells), complex)
    modes[:, k] = (noise[:, k - 1] + 1j * noise[:, cutoff + k - 1]) * sd
    modes[:, k] *= np.exp(-1j * np.pi * k / grid.cells)
    return _normalise_fields(np.fft.fft(modes).real, grid, size)


def _draw_noise(size: int | None, cells: int, random_state: RandomState) -> Array:
    row_count = 1 if size is None else as_draw_count(size, cells)
    return np.random.default_rng(random_state).standard_normal((row_count, cells))


def _normalise_fields(fields: Array, grid: Grid, size: int | None) -> Array:
    density = np.exp(fields.min(axis=1, keepdims=True) - fields)
    density /= (density @ grid.widths)[:, None]
    return density[0] if size is None else density
