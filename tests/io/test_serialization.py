"""`save` and `load` preserve results of every format version, and reject invalid files."""

import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.saved_results import (
    FIXTURE_DIRECTORY,
    X,
    compute_log_outputs,
    compute_outputs,
    compute_theory_outputs,
)

import pkjax as pk
from pkjax import kernels as K

pytestmark = pytest.mark.no_xla_optimizations
VERSION_1_PATH = FIXTURE_DIRECTORY / "version1.pkjax"


def test_load_version_1_preserves_outputs_after_resaving(tmp_path):
    saved = pk.load(VERSION_1_PATH)
    assert_allclose(compute_outputs(saved), saved["readings"], rtol=1e-5, atol=1e-6)
    pk.save(tmp_path / "resaved", saved)
    assert_array_equal(compute_outputs(pk.load(tmp_path / "resaved")), compute_outputs(saved))


def test_verify_rejects_version_1_design_with_reason():
    design = pk.load(VERSION_1_PATH)["design"]
    assert not design.interrupted and design.design.column_names is None
    with pytest.raises(ValueError, match=r"0\.4 or later"):
        design.verify()


def test_load_version_2_restores_certificate_and_column_names(tmp_path):
    pk.save(tmp_path / "resaved", pk.load(FIXTURE_DIRECTORY / "version2.pkjax"))
    saved = pk.load(tmp_path / "resaved")
    assert saved["design"].certificate.multipliers and saved["design"].verify()
    assert saved["measure"].column_names == ("age", "dose")
    assert_allclose(saved["fit"](pd.DataFrame({"dose": [1.0], "age": [10.0]})), 12, rtol=1e-5)


def test_load_restores_stats_only_from_version_3():
    saved = pk.load(FIXTURE_DIRECTORY / "version3.pkjax")
    assert (saved["response"].stats.solver, saved["fit"].stats.solver) == ("Krylov", "Spectral")
    assert saved["response"].stats.step_count == saved["step_count"] > 0
    assert_allclose([saved["response"].value, saved["fit"]([3])[0]], [0.2, 6], rtol=1e-4)
    assert (
        pk.load(VERSION_1_PATH)["fit"].stats is None and pk.load(VERSION_1_PATH)["response"][0].stats is None
    )


def test_load_does_not_set_proved_for_version_2(tmp_path):
    one = np.float64(1)
    results = [
        pk.theory.Trials(errors=np.ones((2, 1)), threshold=one, least_failure=one, proved=True),
        pk.theory.EigenvalueBounds(
            lower=one, upper=one, any_design=one, printed=one, n=one, count=one, proved=True
        ),
        pk.theory.Budget(least=one, enough=one, design=pk.Measure([0.0]), level=one, proved=True),
    ]
    pk.save(tmp_path / "new", results)
    with (
        zipfile.ZipFile(tmp_path / "new") as new_archive,
        zipfile.ZipFile(tmp_path / "old", "w") as old_archive,
    ):
        for name in new_archive.namelist():
            old_archive.writestr(name, new_archive.read(name).replace(b'{"version": 3', b'{"version": 2'))
    assert [result.proved for result in pk.load(tmp_path / "new")] == [True] * 3
    assert [result.proved for result in pk.load(tmp_path / "old")] == [False] * 3
    assert "did not record" in pk.load(tmp_path / "old")[2].assumptions[0]


def test_save_and_load_preserve_predictions_exactly(tmp_path):
    log = pk.Transitions(X, X > 0, X**2, -X, X > 0.8, steps=np.arange(12))
    fitted = pk.fit(1.7e9 + X, np.sin(3 * X))
    learned = pk.fitted_q(log, horizon=3)
    pk.save(tmp_path / "both", [fitted, learned])
    loaded_fit, loaded_learned = pk.load(str(tmp_path / "both"))
    assert_array_equal(loaded_fit(1.7e9 + X / 2), fitted(1.7e9 + X / 2))
    assert_array_equal(loaded_learned.q(1, X / 2), learned.q(1, X / 2))
    assert (repr(loaded_learned), loaded_learned.regret_bound()) == (repr(learned), learned.regret_bound())
    assert [path.name for path in tmp_path.iterdir()] == ["both"]


class CauchyKernel(K.Kernel):
    scale: float

    def __call__(self, x, y):
        return 1 / (1 + ((x - y) ** 2).sum() / self.scale**2)


def gaussian_kernel(x, y):
    return jnp.exp(-((x - y) ** 2).sum())


def compute_sine_features(params, x):
    return jnp.sin(params["rates"] * x)


@pytest.mark.parametrize(
    "kernel, code",
    [
        (gaussian_kernel, gaussian_kernel),
        (CauchyKernel(2.0) + K.Laplace(), CauchyKernel(1.0)),
        (K.Features(compute_sine_features, {"rates": np.arange(3.0)}), compute_sine_features),
    ],
)
def test_load_restores_user_code_from_like(kernel, code, tmp_path):
    fitted = pk.fit(X, np.sin(3 * X), kernel=kernel, radius=2)
    path = tmp_path / "fit"
    pk.save(path, fitted)
    for like in (fitted, kernel, code):
        assert_array_equal(pk.load(path, like=like)(X / 2), fitted(X / 2))
    for like in (None, lambda a, b: jnp.cos(np.arange(3) * b)[: 3 if code is compute_sine_features else 1]):
        with pytest.raises(ValueError, match="like"):
            pk.load(path, like=like)


def test_load_rejects_corrupted_file_or_returns_same_data(tmp_path):
    path = tmp_path / "design"
    measure = pk.Measure(X)
    pk.save(path, measure)
    original = path.read_bytes()
    corrupted = [original[:i] + bytes([original[i] ^ 0x55]) + original[i + 1 :] for i in range(len(original))]
    rejected_count = 0
    for data in [b"", b"not a zip", original[:-30], *corrupted]:
        path.write_bytes(data)
        try:
            assert_array_equal(jax.tree.leaves(pk.load(path))[0], measure.points)
        except ValueError as error:
            rejected_count += "damaged" in str(error)
            assert "damaged" in str(error)
    assert rejected_count > len(original) / 2


def test_load_rejects_newer_version_and_pickle(tmp_path):
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("pkjax.json", json.dumps({"version": 4}))
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        pk.load(tmp_path / "newer")
    with zipfile.ZipFile(tmp_path / "pickled", "w") as archive:
        archive.writestr("pkjax.json", json.dumps({"version": 1, "result": {"numpy": "a0"}}))
        with archive.open("a0.npy", "w") as member:
            np.save(member, np.array([{}]))
    with pytest.raises(ValueError, match="damaged"):
        pk.load(tmp_path / "pickled")


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    path = tmp_path / "design"
    pk.save(path, pk.Measure(X))
    path.chmod(0o600)
    pk.save(path, pk.Measure(X))
    assert path.stat().st_mode & 0o777 == 0o600

    def raise_interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pk.save(path, pk.Measure([1.0]))
    with pytest.raises(TypeError, match="Simulator"):
        pk.save(path, pk.envs.simulator("CartPole-v1"))
    assert list(tmp_path.iterdir()) == [path]
    assert_array_equal(pk.load(path).points[:, 0], X)


@pytest.mark.parametrize(
    "name, get_outputs", [("theory", compute_theory_outputs), ("logs", compute_log_outputs)]
)
def test_load_theory_and_log_results_preserves_outputs_after_resaving(name, get_outputs, tmp_path):
    saved = pk.load(FIXTURE_DIRECTORY / f"version1-{name}.pkjax")
    assert_allclose(get_outputs(saved), saved["readings"], rtol=1e-5, atol=1e-6)
    pk.save(tmp_path / "resaved", saved)
    assert_array_equal(get_outputs(pk.load(tmp_path / "resaved")), get_outputs(saved))
