"""Perturbational complexity by distribution mismatch, with proved bounds, in JAX."""

# First, since the other imports take seconds.
from pkjax._src.core import interrupts as _interrupts  # noqa: F401

# isort: split
from pkjax import data, envs, families, kernels, plot, solvers, spaces, theory
from pkjax._src.design.complexity import Complexity, against_uniform, complexity
from pkjax._src.design.minimax_certificate import VerificationError
from pkjax._src.domains import Box, Sphere
from pkjax._src.dynamics.base import Dynamics, DynamicsCheck, Prediction
from pkjax._src.dynamics.fit_dynamics import fit_dynamics
from pkjax._src.io.serialization import load, save
from pkjax._src.kernels.gram import gram, gram_product, mmd
from pkjax._src.learning.fitted_q import fitted_q
from pkjax._src.learning.fitted_reward import fitted_reward
from pkjax._src.learning.learned import Learned
from pkjax._src.learning.online_run import OnlineHistory, OnlineRun
from pkjax._src.learning.q_function import GreedyPolicy
from pkjax._src.learning.regret_bounds import RegretBound
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy
from pkjax._src.mdp.simulator import Simulator
from pkjax._src.measures import Measure
from pkjax._src.offline.coverage import coverage
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.effect import estimate_effect
from pkjax._src.offline.estimate import Estimate, estimate
from pkjax._src.offline.evaluate import compare_policies, evaluate
from pkjax._src.online.interaction import explore_environment, learn_online
from pkjax._src.regression.fit import Fit, fit
from pkjax._src.response.brackets import Response
from pkjax._src.response.response import ConvergenceError, response
from pkjax._src.search.seminorm import seminorm
from pkjax._src.search.worst_case import WorstCase, worst_case

__all__ = [
    "Box",
    "Complexity",
    "ConvergenceError",
    "Coverage",
    "Dynamics",
    "DynamicsCheck",
    "Estimate",
    "FiniteMDP",
    "Fit",
    "GreedyPolicy",
    "Learned",
    "Measure",
    "NetworkPolicy",
    "OnlineHistory",
    "OnlineRun",
    "Prediction",
    "RegretBound",
    "Response",
    "Simulator",
    "Sphere",
    "TablePolicy",
    "Transitions",
    "VerificationError",
    "WorstCase",
    "against_uniform",
    "compare_policies",
    "complexity",
    "coverage",
    "data",
    "envs",
    "estimate",
    "estimate_effect",
    "evaluate",
    "explore_environment",
    "families",
    "fit",
    "fit_dynamics",
    "fitted_q",
    "fitted_reward",
    "gram",
    "gram_product",
    "kernels",
    "learn_online",
    "load",
    "mmd",
    "plot",
    "response",
    "save",
    "seminorm",
    "solvers",
    "spaces",
    "theory",
    "worst_case",
]
