"""The propositions and theorems of the paper, as functions. docs/theory.md maps each to its function."""

from pkjax._src.learning.adaptive_sampling import History
from pkjax._src.theory.assumptions import (
    BellmanCheck,
    Concentrability,
    bellman_check,
    concentrability,
    concentrability_bound,
)
from pkjax._src.theory.eigenvalue_bounds import EigenvalueBounds, eigenvalue_bounds
from pkjax._src.theory.examples import HomingPolicy, SphereWalk, sphere_bandit
from pkjax._src.theory.family_complexity import (
    FamilyComplexity,
    SamplerResponse,
    complexity,
    sampler_response,
)
from pkjax._src.theory.lower_bounds import HardPair, Trials, error_floor, hard_pair
from pkjax._src.theory.rates import (
    Decay,
    Errors,
    RegretLink,
    decay_rate,
    regression_errors,
    regret_link,
    regrets,
)
from pkjax._src.theory.sample_complexity import Budget, samples_needed
from pkjax._src.theory.samplers import AdaptiveSampler, FixedSampler, ProbingSampler, TwoStageSampler
from pkjax._src.theory.spectra import Spectrum, mercer, sphere_complexity

__all__ = [
    "AdaptiveSampler",
    "BellmanCheck",
    "Budget",
    "Concentrability",
    "Decay",
    "EigenvalueBounds",
    "Errors",
    "FamilyComplexity",
    "FixedSampler",
    "HardPair",
    "History",
    "HomingPolicy",
    "ProbingSampler",
    "RegretLink",
    "SamplerResponse",
    "Spectrum",
    "SphereWalk",
    "Trials",
    "TwoStageSampler",
    "bellman_check",
    "complexity",
    "concentrability",
    "concentrability_bound",
    "decay_rate",
    "eigenvalue_bounds",
    "error_floor",
    "hard_pair",
    "mercer",
    "regression_errors",
    "regret_link",
    "regrets",
    "sampler_response",
    "samples_needed",
    "sphere_bandit",
    "sphere_complexity",
]
