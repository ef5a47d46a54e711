"""`fit_dynamics`, and the choice between the count model and the kernel model."""

from typing import Any

import jax
from jaxtyping import Array

from pkjax._src.core.validation import as_key, check_concrete, make_numpy_rng
from pkjax._src.dynamics.base import Dynamics
from pkjax._src.dynamics.count_model import fit_count_dynamics
from pkjax._src.dynamics.kernel_fit import fit_kernel_dynamics
from pkjax._src.dynamics.training_rows import TrainingRows, build_training_rows
from pkjax._src.kernels.base import as_kernel
from pkjax._src.logs.transitions import Transitions, validate_log


def is_countable(rows: TrainingRows, kernel: Any) -> bool:
    """Return whether the pairs are finite, and `kernel` relates no two states."""
    if not (rows.has_recurring_states and isinstance(rows.space, int)):
        return False
    return kernel is None or bool(as_kernel(kernel).separating(rows.observations.shape[1] + 1)[:-1].all())


def fit_dynamics(transitions: Transitions, *, kernel: Any = None, key: Array | None = None) -> Dynamics:
    """Fit a model of transitions, rewards and termination to a log, with its uncertainty.

    For recurring states and discrete actions it counts outcomes. Otherwise it fits Gaussian processes, and
    corrects them at contacts and thresholds with trees on their residuals.

    Args:
        transitions: The log.
        kernel: A kernel on observations followed by actions. By default each output gets a Cauchy kernel
            with fitted lengthscales. A linear function is always added.
        key: The random key for subsamples and posterior draws. The default has seed 0.

    Returns:
        The model.

    Raises:
        TypeError: If an argument is traced or has an unsupported type.
        ValueError: If the log has more than 256 observation and action columns, or too many states.

    Example:
        >>> x, a = np.random.default_rng(0).uniform(-1, 1, (2, 300))
        >>> model = fit_dynamics(pk.Transitions(x, a, -(x**2), x + a, np.zeros(300)))
        >>> prediction = model.predict([0.5], [-0.2])
        >>> prediction.next_observations.round(2).tolist(), prediction.rewards.round(2).tolist()
        ([[0.3]], [-0.25])
    """
    check_concrete("kernel and key", kernel, key)
    rows = build_training_rows(validate_log(transitions))
    rng = make_numpy_rng(jax.random.key(0) if key is None else as_key(key))
    if is_countable(rows, kernel):
        return fit_count_dynamics(rows)[0]
    return fit_kernel_dynamics(rows, kernel, rng)
