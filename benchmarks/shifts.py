"""Simulated regression problems with covariate shift, shared by tests and benchmarks."""

import numpy as np

SHAPES = {
    "flat": lambda x: 0 * x[:, 0],
    "linear": lambda x: x.sum(1) / x.shape[1] ** 0.5,
    "wave": lambda x: np.sin(2 * x[:, 0]) + x[:, -1] ** 2 / 2,
    "kink": lambda x: np.maximum(x[:, 0] + x[:, -1], 0),
    "jump": lambda x: 2.0 * (x[:, 0] > 0.8) + x[:, 0] * x[:, -1] / 2,
    "cusp": lambda x: 2 * abs(x[:, 0] - 0.8) ** 0.5 + abs(x[:, -1]) ** 0.5,
}


def _sample_gaussian(rng, row_count, column_count, is_target):
    mean = (1 if column_count < 8 else 0.7) * is_target
    x = mean + (0.7 if is_target else 1) * rng.normal(size=(row_count, column_count))
    x[:, 1 : column_count // 2] = x[:, 1 : column_count // 2] > 1
    return x


def _sample_survey(rng, row_count, column_count, is_target):
    """Sample zero-inflated gamma and binary columns. The target is a rare subpopulation."""
    x = rng.gamma(2, 0.4 if is_target else 1, (row_count, column_count)) * (
        rng.random((row_count, column_count)) > (0.6 if is_target else 0.1)
    )
    x[:, 1 : column_count // 2] = rng.random((row_count, column_count // 2 - 1)) < (0.7 if is_target else 0.1)
    return x


LAYOUTS = {
    "Gaussian, n = 40, d = 1": (_sample_gaussian, 40, 1),
    "Gaussian, n = 300, d = 2": (_sample_gaussian, 300, 2),
    "Gaussian, n = 300, d = 8": (_sample_gaussian, 300, 8),
    "Survey, n = 600, d = 6": (_sample_survey, 600, 6),
}


def make_problem(layout, shape, seed):
    """Return `(x, y, target_points, true_mean)`.

    The noise scale is 0.2 for an even `seed` and 1 for an odd one. It is heteroscedastic if `seed % 4 > 1`.
    """
    sample_points, row_count, column_count = LAYOUTS[layout]
    f = SHAPES[shape]
    rng = np.random.default_rng(seed)
    x = sample_points(rng, row_count, column_count, is_target=False)
    target_points = sample_points(rng, 50, column_count, is_target=True)
    noise_scale = (0.2, 1)[seed % 2] * (1 + (seed % 4 > 1) * (x[:, 0] > 0.7))
    return x, f(x) + noise_scale * rng.normal(size=row_count), target_points, f(target_points).mean()
