"""Families: the sets Pi of distributions. A `FiniteMDP`, a `Box` and a `Sphere` are also families."""

from pkjax._src.search.abstract_family import Family
from pkjax._src.search.density_ratio import DensityRatio
from pkjax._src.search.families import Listed, Points, Union
from pkjax._src.search.gradient_families import Parametric
from pkjax._src.search.policy_search import Policies

__all__ = ["DensityRatio", "Family", "Listed", "Parametric", "Points", "Policies", "Union"]
