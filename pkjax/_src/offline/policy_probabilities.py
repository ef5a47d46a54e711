"""A policy's probabilities of discrete actions: exact if it returns them, and otherwise from its samples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pkjax._src.core.rows import find_unique_rows
from pkjax._src.core.validation import AnyArray
from pkjax._src.mdp.actor import Actor
from pkjax._src.mdp.conversion import validate_actions, validate_probabilities

# A policy that samples its actions is called on about this many rows in total, and at least this many times
# each.
_SAMPLE_BUDGET, _MIN_SAMPLE_COUNT = 200_000, 8


def _merge_extra_actions(probabilities: AnyArray, action_count: int) -> np.ndarray:
    """Return `action_count` columns, the last of which has the sum of the remaining ones."""
    padded = np.pad(probabilities, [(0, 0)] * (probabilities.ndim - 1) + [(0, action_count)])
    return np.add.reduceat(padded, np.arange(action_count), axis=-1)


def compute_probabilities(
    actor: Actor, step: int, observations: Float[np.ndarray, "n d"], action_count: int, sample_count: int
) -> Float[np.ndarray, "n A"]:
    """Average `sample_count` calls of the policy. The last column stands for all higher actions."""
    if actor.table is not None:
        return _merge_extra_actions(actor.get_step_probabilities(step, observations), action_count)
    outputs = np.asarray(actor.compute_outputs(step, np.tile(observations, (sample_count, 1))))
    if outputs.shape[1] == 1:
        validate_actions(outputs, max(action_count, int(outputs.max()) + 1), "the policy's actions")
        outputs = outputs.clip(max=action_count - 1) == np.arange(action_count)
    else:
        outputs = _merge_extra_actions(validate_probabilities(outputs, "the policy's outputs"), action_count)
    return outputs.reshape(sample_count, len(observations), -1).mean(0)


def get_sample_count(
    actor: Actor, horizon: int, observations: Float[np.ndarray, "n d"], row_count: int
) -> int:
    """Return the number of calls for each of `row_count` rows, which is 1 unless the outputs are random."""
    if not actor.has_random_outputs(horizon, observations):
        return 1
    return max(_SAMPLE_BUDGET // row_count, _MIN_SAMPLE_COUNT)


class ActionProbabilities(NamedTuple):
    # A policy that can't depend on the step has one step.
    values: Float[np.ndarray, "#H S A"]
    # Infinite if `values` are exact.
    sample_count: float

    @staticmethod
    def tabulate(
        actor: Actor, observations: Float[np.ndarray, "S d"], horizon: int, action_count: int
    ) -> "ActionProbabilities":
        step_count = 1 if actor.is_stationary else horizon
        observations, indices = find_unique_rows(observations)
        count = get_sample_count(actor, step_count, observations, step_count * len(observations))
        values = [
            compute_probabilities(actor, step, observations, action_count, count)
            for step in range(step_count)
        ]
        return ActionProbabilities(np.stack(values)[:, indices], count if count > 1 else np.inf)
