"""Loading a `theory.Budget` of format version 2."""

import json
import zipfile

import numpy as np
import pytest

import pkjax as pk

pytestmark = pytest.mark.no_xla_optimizations


@pytest.mark.parametrize("design", [None, pk.Measure([0.0])])
def test_load_marks_version_2_budget_unproved_and_states_the_reason(tmp_path, design):
    pk.save(
        tmp_path / "new",
        pk.theory.Budget(least=np.float64(300), enough=np.float64(301), design=design, level=np.float64(1)),
    )
    with (
        zipfile.ZipFile(tmp_path / "new") as new_archive,
        zipfile.ZipFile(tmp_path / "old", "w") as old_archive,
    ):
        for name in new_archive.namelist():
            content = new_archive.read(name)
            old_archive.writestr(
                name, json.dumps(json.loads(content) | {"version": 2}) if "json" in name else content
            )
    loaded = pk.load(tmp_path / "old")
    assert not loaded.proved and ("quadrature" in loaded.assumptions[0]) == (design is None)
