"""Count the programs that JAX lowers during a call."""

import jax


def run_and_count_compilations(function, arguments):
    """Return the result of `function` for each argument, and the number of programs that each lowered."""
    results, counts = [], []

    def record_event(name, *_, **__):
        counts[-1] += name.endswith("jaxpr_to_mlir_module_duration")

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        for argument in arguments:
            counts.append(0)
            results.append(function(argument))
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    return results, counts


def assert_compiles_once(function, arguments):
    """Assert that `function` compiles for the first argument only, and return all results."""
    results, counts = run_and_count_compilations(function, arguments)
    assert counts[0] > 0 and not any(counts[1:]), counts
    return results
