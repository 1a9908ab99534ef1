"""Spread factors that give a model's 90% intervals their nominal coverage on held-out blocks.

The method is that of normalized conformal prediction: the factor is the 0.9 quantile of the errors, each
measured in half-widths of its own interval.
"""

import numpy as np

NOMINAL_COVERAGE = 0.9
_MIN_FACTOR = 0.25
_MAX_FACTOR = 16.0
_LOG_HORIZON_BANDWIDTH = 0.6
_PRIOR_BLOCK_COUNT = 1.0  # A factor of 1 counts as much as this many blocks of evidence.
_FOLD_COUNT = 5


def compute_scores(real: np.ndarray, mean: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Returns the smallest factor on the spread around `mean` at which [`low`, `high`] contains `real`."""
    errors = np.abs(real - mean)
    half_widths = np.where(real > mean, high - mean, mean - low)
    is_covered = (low <= real) & (real <= high)
    scores = np.divide(errors, half_widths, out=np.full_like(errors, np.inf), where=half_widths > 0)
    return np.where(is_covered, np.minimum(scores, 1), scores)


def fit_spread_factors(
    scores: np.ndarray, horizons: np.ndarray, blocks: np.ndarray, length: int
) -> np.ndarray:
    """Returns the factors [length, columns] for the horizons 1 to `length`.

    They are estimated at the powers of two, from the forecasts of similar horizons, and interpolated. Beyond
    the longest of `horizons` they are constant.

    Args:
        scores: [forecasts, columns]: the results of `compute_scores`.
        horizons: [forecasts]: the number of steps from the start of each forecast, from 1.
        blocks: [forecasts]: the held-out block of each. A block counts as one piece of evidence.
        length: The number of horizons to return.
    """
    if not len(scores):
        return np.ones([length, scores.shape[1]])
    log_scores = np.log(np.clip(scores, _MIN_FACTOR, _MAX_FACTOR))
    knots = np.unique(np.minimum(2 ** np.arange(int(horizons.max()).bit_length() + 1), horizons.max()))
    log_factors = []
    for knot in knots:
        weights = np.exp(-0.5 * np.square(np.log(horizons / knot) / _LOG_HORIZON_BANDWIDTH)) / horizons
        quantile = np.quantile(log_scores, NOMINAL_COVERAGE, axis=0, weights=weights, method="inverted_cdf")
        block_count = len(np.unique(blocks[2 * horizons > knot]))
        log_factors.append(quantile * block_count / (block_count + _PRIOR_BLOCK_COUNT))
    log_steps = np.log(np.arange(1, length + 1))
    curves = [np.interp(log_steps, np.log(knots), column) for column in np.transpose(log_factors)]
    return np.exp(np.transpose(curves))


def cross_fit_spread_factors(scores: np.ndarray, horizons: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Returns a factor [forecasts, columns] for each of `scores`, fitted without the scores of its block."""
    folds = np.unique(blocks, return_inverse=True)[1] % _FOLD_COUNT
    factors = np.ones_like(scores)
    for fold in np.unique(folds):
        is_other = folds != fold
        fitted = fit_spread_factors(scores[is_other], horizons[is_other], blocks[is_other], horizons.max())
        factors[~is_other] = fitted[horizons[~is_other] - 1]
    return factors
