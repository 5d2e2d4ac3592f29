"""Average each term of a regression over the candidates for its prior variances."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pmfield.kernels.compile import Array, kernel
from pmfield.kernels.vector import exponentiate, take_logs

_MIN_WEIGHT = 1e-5  # A lighter candidate is left out of the averages.


class Hyperpriors(NamedTuple):
    """Term t has the coefficients `starts[t]` to `starts[t + 1]`.

    If present, their variances are one of its spectra times the square of a size. Its
    sizes are evenly spaced in their logs.
    """

    starts: NDArray[np.intp]
    spectra: Array  # Of all the terms, each a flattened (coefficients, spectra).
    spectrum_starts: NDArray[np.intp]
    spectrum_counts: NDArray[np.intp]
    size_counts: NDArray[np.intp]
    size_ranges: Array  # (terms, 2): where the prior is log-uniform. It fades beyond.
    presence: Array  # Each term's prior probability.
    min_draw_presence: Array  # The least probability with which draws include it.
    draw_powers: Array  # Draws weigh its sizes by this power of their squares.


class Shrinkage(NamedTuple):
    """The posterior of the terms, which `average_terms` updates in place."""

    variances: Array  # A normal prior that gives each coefficient its posterior mean.
    draw_variances: Array  # Each coefficient's mean squared deviation in the draws.
    probabilities: Array  # That each term is present.
    log_bayes_factors: Array  # For each term, against its absence.
    sizes: Array  # Each term's geometric mean size, if it is present.


@kernel
def average_terms(
    hyperpriors: Hyperpriors,
    terms: NDArray[np.intp],
    precisions: Array,
    gradients: Array,
    result: Shrinkage,
) -> None:
    """Update `terms`, given the log likelihood g b - p b² / 2 of each coefficient b."""
    for t in terms:
        start, stop = hyperpriors.starts[t], hyperpriors.starts[t + 1]
        size_count, shape_count = (
            hyperpriors.size_counts[t],
            hyperpriors.spectrum_counts[t],
        )
        low, high = np.log(hyperpriors.size_ranges[t])
        log_sizes = (
            low - 1 + (high - low + 2) / (size_count - 1) * np.arange(size_count)
        )
        squares, priors = np.exp(2 * log_sizes), np.empty(size_count)
        for z in range(size_count):
            outside = max(low - log_sizes[z], log_sizes[z] - high, 0.0)
            priors[z] = 1 / (1 + 2 * outside * outside) ** 2
        prior_sum = priors.sum() * shape_count

        count = shape_count * size_count
        weights, products, variances = np.zeros(count), np.ones(count), np.empty(count)
        spectra = hyperpriors.spectra[hyperpriors.spectrum_starts[t] :]
        for k in range(start, stop):
            precision, gain = precisions[k], gradients[k] ** 2 / 2
            for shape in range(shape_count):
                share = spectra[(k - start) * shape_count + shape]
                for z in range(size_count):
                    variances[shape * size_count + z] = share * squares[z]
            for h in range(count):
                factor = 1 + variances[h] * precision
                weights[h] += gain * variances[h] / factor
                products[h] *= factor
            if (k - start) % 8 == 7 or k == stop - 1:  # Before a product can overflow.
                take_logs(products)
                for h in range(count):
                    weights[h] -= products[h] / 2
                    products[h] = 1.0
        peak = weights.max()
        weights -= peak
        exponentiate(weights)
        for h in range(count):
            weights[h] *= priors[h % size_count] / prior_sum
        total = weights.sum()
        log_factor, presence = peak + math.log(total), hyperpriors.presence[t]
        absence = (1 - presence) * math.exp(min(-log_factor, 700.0))
        probability = presence / (presence + absence)
        draw_probability = max(probability, hyperpriors.min_draw_presence[t])
        result.log_bayes_factors[t], result.probabilities[t] = log_factor, probability

        # Given presence: the means of f = v / (1 + v p) and of 1 / (1 + v p), and then
        # of f and f² under the weights of the draws.
        moments, log_size, draw_total = np.zeros((4, stop - start)), 0.0, 0.0
        for h in range(count):
            weight = weights[h] / total
            if weight < _MIN_WEIGHT:
                continue
            shape, z = divmod(h, size_count)
            log_size += weight * log_sizes[z]
            draw_weight = weight * squares[z] ** hyperpriors.draw_powers[t]
            draw_total += draw_weight
            for k in range(stop - start):
                variance = spectra[k * shape_count + shape] * squares[z]
                remainder = 1 / (1 + variance * precisions[start + k])
                moments[0, k] += weight * variance * remainder
                moments[1, k] += weight * remainder
                moments[2, k] += draw_weight * variance * remainder
                moments[3, k] += draw_weight * (variance * remainder) ** 2
        result.sizes[t] = math.exp(log_size)
        for k in range(stop - start):
            shrunken, square = probability * moments[0, k], gradients[start + k] ** 2
            remainder = 1 - probability + probability * moments[1, k]
            result.variances[start + k] = shrunken / remainder
            first, second = moments[2, k] / draw_total, moments[3, k] / draw_total
            spread = draw_probability * (second - 2 * first * shrunken) + shrunken**2
            result.draw_variances[start + k] = (
                draw_probability * first + max(spread, 0.0) * square
            )
