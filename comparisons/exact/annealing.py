"""The evidence at any order by annealed importance sampling.

Dense algebra, written from the model's definition, that shares no code with pmfield.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Array = NDArray[np.float64]

LEAPFROG_STEP_COUNT = 4
LEAPFROG_STEP_SIZE = 0.35


def build_precision_root(cells: int, ell: float, order: int, periodic: bool) -> Array:
    """Return B, where B'B is the field's prior precision on the unit interval."""
    identity = np.eye(cells)
    rows = np.vstack([identity, identity[:order]]) if periodic else identity
    blocks = [np.diff(rows, order, axis=0) * (cells * ell) ** (order - 0.5)]
    for k in range(1, 1 if periodic else order):
        # The slope and curvature at the centre have standard deviations 10 and 100.
        differences = np.diff(identity, k, axis=0)
        middle = differences[(cells - k - 1) // 2 : (cells - k) // 2 + 1]
        blocks.append(middle * (cells / 10) ** k / np.sqrt(len(middle)))
    return np.vstack(blocks)


def estimate_log_evidence(
    rng: np.random.Generator,
    counts: Array,
    root: Array,
    center: Array,
    particle_count: int,
    stage_count: int,
) -> tuple[float, float]:
    """Return the log evidence on the unit interval, and its standard error.

    Particles start from a Gaussian about the field ``center`` and are moved by HMC
    towards the posterior. A poor ``center`` adds variance but no bias.
    """
    cells, total = len(counts), counts.sum()
    rate = total / cells * np.exp(-center)
    action = ((root @ center) ** 2).sum() / 2 + counts @ center + rate.sum()
    linear_term = root.T @ (root @ center) + counts - rate
    upper_factor = np.linalg.qr(np.vstack([root, np.diag(np.sqrt(rate))]), mode="r")
    covariance_root = linalg.inv(upper_factor).T

    def compute_excess_action(whitened: Array) -> tuple[Array, Array]:
        """Return the action minus its quadratic approximation, and its gradient."""
        offset = whitened @ covariance_root
        # Past e^100 the weight is zero anyway.
        exp_remainder = np.exp(np.minimum(-offset, 100 + center)) - 1 + offset
        value = offset @ linear_term + (exp_remainder - offset**2 / 2) @ rate
        return value, (linear_term - rate * exp_remainder) @ covariance_root.T

    whitened = rng.standard_normal((particle_count, cells))
    value, gradient = compute_excess_action(whitened)
    log_weights = np.zeros(particle_count)
    inverse_temperatures = np.linspace(0, 1, stage_count + 1) ** 2
    for inverse_temperature, increase in zip(
        inverse_temperatures[1:], np.diff(inverse_temperatures), strict=True
    ):
        log_weights -= increase * value
        momentum = rng.standard_normal(whitened.shape)
        energy = (whitened**2 + momentum**2).sum(1) / 2 + inverse_temperature * value
        angle = LEAPFROG_STEP_SIZE * rng.uniform(0.3, 1.3, (particle_count, 1))
        cos, sin = np.cos(angle), np.sin(angle)
        proposal, new_value, new_gradient = whitened, value, gradient
        for _ in range(LEAPFROG_STEP_COUNT):
            # The Gaussian part is integrated exactly, as a rotation.
            momentum = momentum - angle / 2 * inverse_temperature * new_gradient
            proposal, momentum = (
                cos * proposal + sin * momentum,
                cos * momentum - sin * proposal,
            )
            new_value, new_gradient = compute_excess_action(proposal)
            momentum = momentum - angle / 2 * inverse_temperature * new_gradient
        new_energy = (proposal**2 + momentum**2).sum(
            1
        ) / 2 + inverse_temperature * new_value
        accept = new_energy - energy < rng.exponential(size=particle_count)
        whitened[accept], gradient[accept] = proposal[accept], new_gradient[accept]
        value[accept] = new_value[accept]

    log_gaussian_volume = (
        np.log(linalg.svdvals(root)[: cells - 1]).sum()
        - np.log(np.abs(np.diag(upper_factor))).sum()
        + np.log(2 * np.pi / cells) / 2
    )
    constant = total * np.log(total) - special.gammaln(total)
    weights = special.softmax(log_weights) * particle_count
    log_mean = special.logsumexp(log_weights) - np.log(particle_count)
    error = weights.std(ddof=1) / np.sqrt(particle_count)
    return float(log_mean + log_gaussian_volume + constant - action), float(error)
