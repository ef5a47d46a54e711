"""`Learned`, the result of `fitted_q` and `fitted_reward`."""

import dataclasses
from typing import Any

from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from pkjax._src.core.pytree import Pytree, format_array, static
from pkjax._src.core.validation import AnyArray
from pkjax._src.kernels.base import Kernel
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.regret_bounds import RegretBound, RegretStatistics, compute_regret_bound
from pkjax._src.mdp.policies import TablePolicy, TableValues
from pkjax._src.measures import Measure
from pkjax._src.regression.fit import Fit


class Learned(Pytree):
    """A learned policy and its action values.

    Attributes:
        queries: The number of calls to the simulator; 0 for a log.
        kernel: The kernel of the fits.
        radius: The radius of each step's fit, `[H]`, as given or as selected.
        rank: The number of Nystrom centers, or None if the fits used all points.
        design: The queried points, in the form that `design=` accepts with generative access; None for a
            log.
        reward: The rewards fitted by Algorithm 2, with one column per step; None for `fitted_q`.

    Example:
        >>> log = pk.Transitions([0, 0], [0, 1], [1.0, 2.0], [0, 0], [False, False])
        >>> result = pk.fitted_q(log, horizon=3)
        >>> result.q(2, [0]).round().tolist(), result.radius.shape
        ([[1.0, 2.0]], (3,))
    """

    _: dataclasses.KW_ONLY
    _values: GreedyPolicy | TableValues
    _table: TablePolicy | None
    _value: Float[Array, ""] | None
    queries: int = static()
    kernel: Kernel
    radius: Float[AnyArray, " H"]
    rank: int | None = static()
    design: Measure | None
    reward: Fit | None
    _regret_statistics: RegretStatistics

    @property
    def policy(self) -> GreedyPolicy | TablePolicy:
        """The greedy policy: a `TablePolicy` for a finite MDP, and otherwise a `GreedyPolicy`."""
        if self._table is not None:
            return self._table
        assert isinstance(self._values, GreedyPolicy)
        return self._values

    @property
    def stationary_policy(self) -> GreedyPolicy | TablePolicy:
        """The policy that is greedy for step 0's Q at every step. It has no horizon."""
        return self.policy.make_stationary()

    @property
    def horizon(self) -> int:
        """The number of steps H that were planned for. If `policy` is stationary, the number of backups."""
        return self.radius.shape[-1]

    @property
    def has_value(self) -> bool:
        """Whether `value` is available. It is not for a log whose start states are unknown."""
        return self._value is not None

    @property
    def value(self) -> Float[Array, ""]:
        """The fitted estimate of the optimal return from the start states.

        Raises:
            ValueError: If `has_value` is false.
        """
        if self._value is None:
            raise ValueError(
                "value needs start states, and the log does not identify them: give Transitions "
                "steps= or episodes= that determine them, or call .policy.value(0, start_observations)"
            )
        return self._value

    def q(
        self, step: int | Array, observations: Any, actions: ArrayLike | None = None
    ) -> Float[Array, "n *A"]:
        """Evaluate the fitted action values.

        Args:
            step: The step, from 0. It must be below `horizon`, unless the discount was below 1.
            observations: Observations `[n, d]`.
            actions: One action per observation, `[n]` or `[n, k]`. Required for continuous actions.

        Returns:
            The values `[n]` of `actions`, or without them the values `[n, A]` of all discrete actions.
        """
        return self._values.q(step, observations, actions)

    def regret_bound(
        self, level: float = 0.95, *, radius: ArrayLike | None = None, reward_range: ArrayLike | None = None
    ) -> RegretBound:
        """Bound the policy's regret in the undiscounted return of `horizon` steps.

        Only samples from a finite MDP can improve on the trivial bound, which is also the result if the data
        refutes an assumption. If a reachable pair of a finite MDP was never sampled, the bound is infinite
        unless a radius or a range is stated.

        Args:
            level: The probability with which the bound holds.
            radius: The assumed maximum RKHS norm of a step's reward, a scalar or `[H]`. It replaces the
                radius of the run.
            reward_range: The assumed `(minimum, maximum)` of the mean rewards, in place of the observed one.

        Returns:
            The smallest available bound, with its method and assumptions.

        Raises:
            TypeError: If this result is traced.
            ValueError: If `level`, `radius` or `reward_range` is invalid.
        """
        return compute_regret_bound(
            self._regret_statistics,
            self.kernel,
            self.policy,
            self.horizon,
            level=level,
            radius=radius,
            reward_range=reward_range,
            is_fitted_q=self.reward is None,
        )

    def __repr__(self) -> str:
        value = "" if self._value is None else f"value={format_array(self._value)}, "
        rank = "" if self.rank is None else f", rank={self.rank}"
        return f"Learned({value}horizon={self.horizon}, queries={self.queries}, kernel={self.kernel}{rank})"
