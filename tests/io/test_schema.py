"""The table that maps saved names to classes and attributes."""

import dataclasses
import zipfile

import pytest
from support.saved_results import FIXTURE_DIRECTORY

import pkjax as pk
from pkjax._src.core.pytree import Pytree
from pkjax._src.io import schema

pytestmark = pytest.mark.no_xla_optimizations


def test_saved_types_list_every_attribute():
    for saved_type in schema._SAVED_TYPES:
        cls = saved_type.cls
        if dataclasses.is_dataclass(cls):
            expected = [field.name for field in dataclasses.fields(cls)]
        else:
            expected = getattr(cls, "_fields", None) or ["value", *cls.__annotations__]
        assert sorted(saved_type.get_attributes().values()) == sorted(expected), saved_type.name


def test_saved_names_are_independent_of_class_and_attribute_names(tmp_path, monkeypatch):
    class RenamedSphere(Pytree):
        dimension: int

    pk.save(tmp_path / "before", pk.Sphere(3))
    renamed = schema._SavedType("Sphere", RenamedSphere, "columns=dimension")
    with monkeypatch.context() as patch:
        patch.setitem(schema.SAVED_TYPE_BY_NAME, "Sphere", renamed)
        patch.setitem(schema.SAVED_TYPE_BY_CLASS, RenamedSphere, renamed)
        loaded = pk.load(tmp_path / "before")
        assert type(loaded) is RenamedSphere and loaded.dimension == 3
        pk.save(tmp_path / "after", loaded)
    assert pk.load(tmp_path / "after").dim == 3


def test_fixtures_contain_every_saved_type():
    manifest = "".join(
        zipfile.ZipFile(path).read("pkjax.json").decode() for path in FIXTURE_DIRECTORY.iterdir()
    )
    assert {name for name in schema.SAVED_TYPE_BY_NAME if f'"{name}"' not in manifest} == {"Features"}
