"""`Simulator(jittable=)`: which functions are traced, and how a failure is reported."""

import itertools
import logging

import jax
import numpy as np
import pytest

import pkjax as pk
from pkjax._src.core.tracing import TracedFunction
from pkjax._src.mdp.oracle import Oracle


def make_simulator(**overrides):
    functions = {"step": lambda key, h, x, action: (x + action, x, False), "initial": lambda key: 0.0}
    return pk.Simulator(actions=2, horizon=3, **functions | overrides)


def compute_returns(simulator):
    return pk.envs.score(lambda observation: 1, simulator, episodes=2).tolist()


UNTRACEABLE_FUNCTIONS = {
    "step": lambda key, h, x, action: (float(x) + action, x, False),
    "initial": lambda key: 0 * float(jax.random.uniform(key)),
    "observe": float,
}


@pytest.mark.parametrize("name", UNTRACEABLE_FUNCTIONS)
def test_jittable_true_names_function_and_chains_tracing_error(name):
    simulator = make_simulator(**{name: UNTRACEABLE_FUNCTIONS[name]}, jittable=True)
    with pytest.raises(ValueError, match=f"jittable=True, but the simulator's {name} raised") as info:
        compute_returns(simulator)
    assert isinstance(info.value.__cause__, jax.errors.ConcretizationTypeError)


def test_jittable_true_rejects_host_randomness():
    rng = np.random.default_rng(0)
    simulator = make_simulator(step=lambda key, h, x, action: (x, rng.random(), False), jittable=True)
    with pytest.raises(ValueError, match="step draws host randomness"):
        compute_returns(simulator)


def test_jittable_true_rejects_impure_step():
    counter = itertools.count()
    simulator = make_simulator(step=lambda key, h, x, action: (x + next(counter), x, False), jittable=True)
    with pytest.raises(ValueError, match="step is impure"):
        compute_returns(simulator)


def test_jittable_true_rejects_state_that_float32_rounds():
    with pytest.raises(ValueError, match="less than float32 resolves"):
        compute_returns(make_simulator(initial=lambda key: 1e9, jittable=True))


@pytest.mark.parametrize("jittable", [True, False, None])
def test_jittable_selects_tracing_without_changing_returns(jittable, key, caplog):
    caplog.set_level(logging.INFO, "pkjax")
    simulator = make_simulator(jittable=jittable)
    assert (Oracle(simulator, key).get_traced_functions() is None) == (jittable is False)
    assert compute_returns(simulator) == [3, 3]
    assert not caplog.records


def test_jittable_false_passes_no_tracers():
    states = []

    def record_state(state):
        states.append(state)
        return state

    assert compute_returns(make_simulator(observe=record_state, jittable=False)) == [3, 3]
    assert states and not any(isinstance(state, jax.core.Tracer) for state in states)


@pytest.mark.parametrize("name", UNTRACEABLE_FUNCTIONS)
def test_jittable_none_falls_back_and_logs_reason_once(name, key, caplog):
    caplog.set_level(logging.INFO, "pkjax")
    simulator = make_simulator(**{name: UNTRACEABLE_FUNCTIONS[name]})
    assert compute_returns(simulator) == [3, 3]
    reason = Oracle(simulator, key).explain_fallback()
    (record,) = caplog.records
    assert record.levelno == logging.INFO
    assert f"{name} raised ConcretizationTypeError" in reason
    assert reason in record.getMessage()


def test_jittable_rejects_non_boolean():
    with pytest.raises(TypeError, match="jittable must be True, False or None"):
        make_simulator(jittable="yes")


def test_finite_simulator_traces_each_function_once(key, monkeypatch):
    traced_functions = []
    create = TracedFunction.create

    def record_trace(function, *args, **kwargs):
        traced_functions.append(function)
        return create(function, *args, **kwargs)

    monkeypatch.setattr(TracedFunction, "create", record_trace)
    mdp = pk.FiniteMDP([[[1.0], [1.0]]], [1.0], 2, rewards=[[0.0, 0.9]])
    assert Oracle(mdp.simulator(), key).get_traced_functions() is not None
    assert len(traced_functions) == 3
