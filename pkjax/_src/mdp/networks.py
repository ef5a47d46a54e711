"""Policy networks: the default architecture, and adapters for user networks."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from pkjax._src.core.pytree import Pytree, static
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.core.validation import AnyArray
from pkjax._src.domains import Box
from pkjax._src.mdp.conversion import ActionSpace

_HIDDEN_SIZE = 32
# The approximate number of periodic features of the observation, which separate nearby states.
_PERIODIC_FEATURE_COUNT = 16
_STEP_PARAMETER_NAMES = {"h", "step", "t", "time", "timestep"}

# The functions `init(key, restart)` and `apply(params, step, observation)`.
_NetworkFunctions = tuple[Callable[..., Any], Callable[..., Any]]


def get_output_count(space: ActionSpace) -> int:
    return space.dim if isinstance(space, Box) else space


class Network(Pytree, abc.ABC):
    """The architecture of a policy. Its parameters are a separate pytree."""

    @abc.abstractmethod
    def init(self, key: Array, restart: Array) -> Any:
        """Return the initial parameters for the restart with index `restart`, counted from 0."""

    @abc.abstractmethod
    def __call__(
        self, params: Any, step: ArrayLike, target_step: Array, observation: Float[Array, " d"]
    ) -> Array:
        """Return logits, or a continuous action. The search objective is evaluated at `target_step`."""

    def standardize_inputs(self, mean: Float[Array, " d"], std: Float[Array, " d"]) -> "Network":
        """Return the network for observations with this mean and standard deviation."""
        return self

    def partition_params(self, params: Any) -> tuple["Network", Any]:
        """Return a network that holds the untrainable part of `params`, and the trainable part."""
        return self, params

    def combine_params(self, params: Any) -> tuple["Network", Any]:
        """Invert `partition_params`."""
        return self, params


@functools.cache
def _build_default_module(output_count: int) -> Any:
    # flax takes longer to import than the rest of pkjax.
    from flax import linen

    class ModulatedMLP(linen.Module):
        @linen.compact
        def __call__(self, x: Array, time_features: Array) -> Array:
            # Saved files hold the parameters under these names.
            for modulation_name, hidden_name in ("Dense_0", "Dense_1"), ("Dense_2", "Dense_3"):
                modulate = linen.Dense(2 * _HIDDEN_SIZE, kernel_init=linen.zeros_init(), name=modulation_name)
                gain, shift = jnp.split(modulate(time_features), 2)
                x = linen.Dense(_HIDDEN_SIZE, bias_init=linen.initializers.normal(0.5), name=hidden_name)(x)
                x = jnp.tanh(x * (1 + gain) + shift)
            return linen.Dense(output_count, kernel_init=linen.initializers.normal(0.05), name="Dense_4")(x)

    return ModulatedMLP()


class DefaultNetwork(Network):
    """Two tanh layers on the standardized observation, with FiLM conditioning on the remaining steps."""

    observation_mean: Float[AnyArray, " d"]
    observation_std: Float[AnyArray, " d"]
    space: ActionSpace = static()

    def _encode_inputs(
        self, step: ArrayLike, target_step: Array, observation: AnyArray
    ) -> tuple[Array, Array]:
        """Return the features of the observation and those of the number of remaining steps."""
        x = ((observation - self.observation_mean) / self.observation_std).astype(np.float32)
        frequency_count = _PERIODIC_FEATURE_COUNT // len(x)
        frequencies = np.geomspace(0.3, min(0.3 * 2**frequency_count, 6), frequency_count, dtype=np.float32)
        phases = frequencies[:, None] * x + np.arange(frequency_count, dtype=np.float32)[:, None] / 4
        # Triangle waves, because XLA's sine is slow on a CPU.
        periodic_features = 2 * jnp.abs(phases - jnp.round(phases)) - 0.5
        remaining_steps = jnp.maximum(target_step - step, 0)
        time_features = [
            remaining_steps == np.arange(8),
            *(remaining_steps % period == np.arange(period) for period in (2, 3, 4)),
            jnp.exp(-remaining_steps / np.array([4, 16, 64])),
            (remaining_steps / (target_step + 1))[None],
        ]
        return jnp.append(x, periodic_features), jnp.concatenate(time_features, dtype=np.float32)

    def init(self, key: Array, restart: Array) -> Any:
        module = _build_default_module(get_output_count(self.space))
        return module.init(key, *self._encode_inputs(restart, restart, self.observation_mean))

    def __call__(self, params: Any, step: ArrayLike, target_step: Array, observation: Array) -> Array:
        params = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
        module = _build_default_module(get_output_count(self.space))
        outputs = module.apply(params, *self._encode_inputs(step, target_step, observation))
        if not isinstance(self.space, Box):
            return outputs
        # The range is 10% wider than the box, so that its bounds are attainable.
        low, high = np.float32(self.space.low), np.float32(self.space.high)
        return (low + high) / 2 + 0.55 * (high - low) * jnp.tanh(outputs)

    def standardize_inputs(self, mean: Array, std: Array) -> Network:
        return DefaultNetwork(mean, jnp.where(std > 0, std, 1), self.space)


def _infer_argument_order(function: Callable[..., Any]) -> Callable[..., tuple[AnyArray, ...]]:
    """Return a map from `(step, observation)` to the positional arguments of `function`."""
    names = [
        name
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        and (parameter.default is parameter.empty or name in _STEP_PARAMETER_NAMES)
    ]
    if len(names) < 2:
        return lambda step, observation: (observation,)
    if names[1] in _STEP_PARAMETER_NAMES or names[0].startswith(("obs", "state")):
        return lambda step, observation: (observation, step)
    return lambda step, observation: (step, observation)


def _adapt_linen_module(module: Any, example: Float[np.ndarray, " d"]) -> _NetworkFunctions:
    order_arguments = _infer_argument_order(module.__call__)
    return (
        lambda key, restart: module.init(key, *order_arguments(np.int32(0), example)),
        lambda params, step, observation: module.apply(params, *order_arguments(step, observation)),
    )


def _adapt_nnx_module(module: Any) -> _NetworkFunctions:
    from flax import nnx

    order_arguments = _infer_argument_order(module.__call__)
    parts: Any = nnx.split(module, nnx.Param, ...)
    graph, trainable_state, other_state = parts
    leaves, structure = jax.tree.flatten(nnx.to_pure_dict(trainable_state))

    def init_params(key: Array, restart: Array) -> Any:
        """Keep the module's weights at restart 0, and otherwise sample with each leaf's mean and std."""
        noise = map(jax.random.normal, jax.random.split(key, len(leaves)), map(np.shape, leaves))
        samples = (x.mean() + x.std() * z.astype(x.dtype) for x, z in zip(leaves, noise, strict=True))
        return jax.tree.unflatten(structure, map(functools.partial(jnp.where, restart == 0), leaves, samples))

    def apply_module(params: Any, step: Array, observation: Array) -> Array:
        model = nnx.merge(graph, trainable_state, other_state, copy=True)
        nnx.update(model, params)
        model.eval()
        return model(*order_arguments(step, observation))

    return init_params, apply_module


class UserNetwork(Network):
    """A user's network, as traced `init` and `apply` functions."""

    init_fn: TracedFunction
    apply_fn: TracedFunction
    feature_count: int = static()
    output_count: int = static()
    # If True, `params` maps names to variable collections, of which only "params" is trainable.
    is_linen: bool = static(default=False)

    @staticmethod
    def from_policy(policy: Any, feature_count: int, output_count: int) -> "UserNetwork":
        """Trace a linen or nnx module, or the pair `init(key)` and `apply(params, step, observation)`."""
        example = np.zeros(feature_count, jnp.result_type(float))
        base_modules = {cls.__module__ for cls in type(policy).__mro__}
        if is_linen := "flax.linen.module" in base_modules:
            init, apply = _adapt_linen_module(policy, example)
        elif "flax.nnx.module" in base_modules:
            init, apply = _adapt_nnx_module(policy)
        elif isinstance(policy, tuple) and len(policy) == 2 and all(map(callable, policy)):
            init, apply = (lambda key, restart: policy[0](key)), policy[1]
        else:
            raise TypeError(
                "policy must be an instance of a flax linen or nnx module, or a pair of functions init(key) "
                f"and apply(params, step, observation); got {policy!r}"
            )
        try:
            init_fn = TracedFunction.create(init, jax.random.key(0), np.int32(0))
            params = init_fn.get_output_shapes()
            apply_fn = TracedFunction.create(apply, params, np.int32(0), example)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"policy must take one observation of shape ({feature_count},), or a step and such an "
                f"observation, but calling it failed: {error}"
            ) from error
        if getattr(outputs := apply_fn.get_output_shapes(), "size", None) != output_count:
            raise ValueError(
                f"policy must return {output_count} number(s): a logit for each discrete action, or one "
                f"continuous action; got {jax.tree.map(np.shape, outputs)}"
            )
        if not jax.tree.leaves(params.get("params") if is_linen else params):
            raise ValueError(f"policy has no trainable parameters, so there is nothing to search: {policy!r}")
        return UserNetwork(
            init_fn=init_fn,
            apply_fn=apply_fn,
            feature_count=feature_count,
            output_count=output_count,
            is_linen=is_linen,
        )

    def partition_params(self, params: Any) -> tuple[Network, Any]:
        if not self.is_linen:
            return self, params
        collections = {name: values for name, values in params.items() if name != "params"}
        return _PartitionedNetwork(self, collections), {"params": params["params"]}

    def init(self, key: Array, restart: Array) -> Any:
        return self.init_fn(key, restart)

    def __call__(self, params: Any, step: ArrayLike, target_step: Array, observation: Array) -> Array:
        return self.apply_fn(params, step, observation).reshape(-1).astype(np.float32)


class _PartitionedNetwork(Network):
    """A linen module together with its untrainable collections, such as "batch_stats"."""

    network: Network
    collections: dict[str, Any]

    def init(self, key: Array, restart: Array) -> Any:
        return self.network.partition_params(self.network.init(key, restart))[1]

    def __call__(self, params: Any, step: ArrayLike, target_step: Array, observation: Array) -> Array:
        return self.network(self.collections | params, step, target_step, observation)

    def combine_params(self, params: Any) -> tuple[Network, Any]:
        return self.network, self.collections | params
