"""`worst_case` and `complexity`: speed against gradient ascent (row 9), and the quality of the searches."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pkjax as pk
from benchmarks import simulated
from benchmarks.timing import format_duration, measure_call, print_comparison

_KEY = jax.random.key(0)
_EPS = 0.03
_STARTS_PER_STEP = 8
_MAX_ITERATIONS = 300


@functools.partial(jax.jit, static_argnames=("horizon", "iterations"))
def _run_softmax_adam(transitions, initial, gram, weights, learning_rate, horizon, iterations):
    """Return the running maximum of the response by iteration. Factorises nu once, and certifies nothing."""
    sqrt_weights = jnp.sqrt(weights)
    ridges = _EPS**2 * jnp.geomspace(1e-2, 1e3, 40)
    eigenvalues, eigenvectors = jnp.linalg.eigh(sqrt_weights[:, None] * gram * sqrt_weights)
    projected_gram = gram * sqrt_weights @ eigenvectors
    resolvent = 1 / (eigenvalues.clip(0)[:, None] + ridges)
    target_steps = jnp.arange(horizon).repeat(_STARTS_PER_STEP)
    batch_size = len(target_steps)
    transition_matrix = transitions.reshape(len(gram), -1)

    def compute_loss(logits):
        def propagate_occupancy(state_probabilities, step_logits):
            occupancy = (state_probabilities[..., None] * jax.nn.softmax(step_logits)).reshape(batch_size, -1)
            return occupancy @ transition_matrix, occupancy

        _, occupancies = jax.lax.scan(propagate_occupancy, jnp.tile(initial, (batch_size, 1)), logits)
        rho = occupancies[target_steps, jnp.arange(batch_size)]
        schur_complements = (rho @ gram * rho).sum(1, keepdims=True) - (rho @ projected_gram) ** 2 @ resolvent
        responses = jnp.sqrt(((1 + _EPS**2 / ridges) * schur_complements).min(1).clip(1e-12))
        return -responses.sum(), responses.max()

    def take_adam_step(carry, _):
        gradient, value = jax.grad(compute_loss, has_aux=True)(carry[0])
        update, state = optax.adam(learning_rate).update(gradient, carry[1])
        return (carry[0] + update, state), value

    logits = jax.random.normal(_KEY, (horizon, batch_size, *transitions.shape[:2]))
    return jax.lax.cummax(
        jax.lax.scan(take_adam_step, (logits, optax.adam(learning_rate).init(logits)), length=iterations)[1]
    )


def _benchmark_finite_mdp(name, mdp, nu, kernel):
    arrays = (mdp.transitions, mdp.initial, pk.gram(kernel, mdp.points), nu.weights)
    run_adam = functools.partial(_run_softmax_adam, *map(jnp.asarray, arrays), horizon=mdp.horizon)
    # Give Adam its best learning rate, and stop it at the first iteration within 0.1% of its maximum.
    histories = {
        learning_rate: np.asarray(run_adam(learning_rate, iterations=_MAX_ITERATIONS))
        for learning_rate in (0.1, 0.3, 1.0)
    }
    threshold = 0.999 * max(history[-1] for history in histories.values())
    iteration_count, learning_rate = min(
        (int((history < threshold).sum()) + 1, learning_rate) for learning_rate, history in histories.items()
    )

    def find_worst_case(nu):
        return pk.worst_case(mdp, nu, kernel=kernel, eps=_EPS, key=_KEY)

    result = find_worst_case(nu)
    jitted = jax.jit(lambda weights: find_worst_case(nu._replace(weights=weights)).lower)
    assert result.step >= 3
    jax.clear_caches()
    pkjax_calls = {"eager": lambda: find_worst_case(nu).lower, "jit": lambda: jitted(nu.weights)}
    peers = {
        f"Adam, {iteration_count} steps": lambda: run_adam(learning_rate, iterations=iteration_count)[-1]
    }
    description = f"`worst_case`, {name}: {result.lower:.4f} against {threshold / 0.999:.4f}"
    print_comparison("9", description, pkjax_calls, peers, lambda value: value >= threshold, 25)


def compare_with_adam():
    frozen_lake = pk.envs.finite("FrozenLake8x8-v1", 30)
    rng = np.random.default_rng(0)
    occupancy = np.asarray(frozen_lake.occupancy(np.full(frozen_lake.shape, 0.25))).sum(0)
    _benchmark_finite_mdp(
        "FrozenLake 8x8",
        frozen_lake,
        frozen_lake.measure(occupancy * rng.gamma(2, size=frozen_lake.shape)),
        pk.kernels.StateAction(pk.kernels.Laplace(3.0)),
    )
    _benchmark_finite_mdp(
        "100 states",
        *simulated.make_random_mdp(0, 100, 4, 10, 2),
        pk.kernels.StateAction(pk.kernels.Laplace()),
    )


def _print_policy_row(name, simulator, nu, kernel, eps, baseline_name, baseline_response):
    start_time = time.perf_counter()
    result = pk.worst_case(pk.families.Policies(simulator), nu, kernel=kernel, eps=eps, key=_KEY)
    cells = (
        name,
        simulator.horizon,
        result.step,
        f"{result.lower:.4f}",
        baseline_name,
        f"{baseline_response:.4f}",
        f"{result.lower / baseline_response:.2f}",
    )
    print(
        "|",
        " | ".join(map(str, cells)),
        f"| {format_duration(time.perf_counter() - start_time)} |",
        flush=True,
    )


def benchmark_policy_search():
    print("\n| Simulator | H | Step | `lower` | Against | Its response | Ratio | Time |\n" + "|---" * 8 + "|")
    for seed in (1, 2, 3):
        mdp, nu = simulated.make_random_mdp(seed)
        kernel = pk.kernels.StateAction(pk.kernels.Laplace(2.0))
        exact_response = pk.worst_case(mdp, nu, kernel=kernel, eps=_EPS, key=_KEY).lower
        _print_policy_row(
            f"12 states, seed {seed}",
            simulated.make_opaque_simulator(mdp),
            nu,
            kernel,
            _EPS,
            "Exact planning",
            exact_response,
        )
    for name in ("CartPole-v1", "Pendulum-v1"):
        simulator = pk.envs.simulator(f"gymnax:{name}")
        problem = simulator, *simulated.sample_random_policy(simulator, _KEY), _EPS
        _print_policy_row(
            name, *problem, "1,000 random networks", simulated.search_random_networks(*problem, _KEY)
        )
    for horizon, delta in (30, 0.3), (60, 0.15):
        walk, nu = simulated.make_sphere_problem(horizon, delta, 200)
        problem = walk.simulator(), nu, walk.kernel, 0.1
        _print_policy_row(
            f"Proposition 4, delta = {delta}",
            *problem,
            "The greedy policy",
            simulated.search_greedy_policies(walk, nu, 0.1, _KEY),
        )


def measure_throughput():
    """Measure simulator steps per second. No episode terminates early, so the step count is known."""
    print("\n| Simulator | Gradients | First call | Later calls | Steps per second |\n" + "|---" * 5 + "|")
    room = simulated.make_room_problem(np.array([0.75, 0.7]))
    pendulum = pk.envs.simulator("gymnax:Pendulum-v1", 50)
    cases = [("Room, H = 15", *room, pk.kernels.StateAction(pk.kernels.Gaussian(0.2)), "score")]
    cases += [
        ("Pendulum-v1, H = 50", pendulum, *simulated.sample_random_policy(pendulum, _KEY), gradients)
        for gradients in ("score", "pathwise")
    ]
    for name, simulator, nu, kernel, gradients in cases:
        family = pk.families.Policies(simulator, gradients=gradients)
        options = {
            "kernel": kernel,
            "eps": _EPS,
            "key": _KEY,
            "steps": simulator.horizon - 1,
            "iterations": 100,
        }
        first_seconds, median_seconds = measure_call(
            "pkjax", functools.partial(pk.worst_case, family, nu, **options), lambda result: result.lower > 0
        )
        # 100 iterations of 32 policies with 64 episodes each. The pilot and evaluation episodes are
        # included in the time but not in `step_count`.
        step_count = 100 * 32 * 64 * simulator.horizon
        print(
            f"| {name} | {gradients} | {format_duration(first_seconds)} | "
            f"{format_duration(median_seconds)} | {step_count / median_seconds / 1e6:.1f} million |",
            flush=True,
        )


def benchmark_sphere_designs():
    print("\n| Domain | Kernel | Exact | Scored | Above | `lower` | `upper` | Time |\n" + "|---" * 8 + "|")
    rng = np.random.default_rng(0)
    for dimension, kernel, expected in (
        (2, pk.kernels.Laplace(), 0.590795),
        (3, pk.kernels.Laplace(), 0.774170),
        (3, pk.kernels.NTK(), 0.501486),
    ):
        sphere = pk.Sphere(dimension)
        start_time = time.perf_counter()
        initial_design = pk.Measure(np.eye(dimension)[0] + 0.05 * rng.normal(size=(200, dimension)))
        result = pk.complexity(sphere, kernel=kernel, eps=0.1, key=_KEY, start=initial_design)
        seconds = time.perf_counter() - start_time
        test_points = np.asarray(sphere.sample(jax.random.key(1), 100_000))
        with jax.enable_x64(True):
            compute_gram = functools.partial(pk.gram, kernel)
            max_response = simulated.compute_point_responses(
                compute_gram, result.design, test_points, 0.1
            ).max()
        cells = (
            f"{expected:.4f} | {max_response:.4f} | {max_response / expected - 1:.1%} | "
            f"{result.lower:.4f} | {result.upper:.4f}"
        )
        print(f"| `{sphere}` | {type(kernel).__name__} | {cells} | {format_duration(seconds)} |", flush=True)
