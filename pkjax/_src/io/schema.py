"""The types that a saved file can hold, and their saved class and field names."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pkjax._src.design.complexity import Baseline, Complexity
from pkjax._src.design.minimax_certificate import Certificate
from pkjax._src.design.witnesses import Witnesses
from pkjax._src.domains import Box, Sphere
from pkjax._src.dynamics.base import DynamicsCheck, Prediction
from pkjax._src.dynamics.count_model import CountDynamics
from pkjax._src.dynamics.gaussian_process import Cauchy
from pkjax._src.dynamics.kernel_model import EncodedKernel, InputEncoder, KernelDynamics, Predictor
from pkjax._src.dynamics.support import Support
from pkjax._src.kernels.base import Product, Scaled, Sum
from pkjax._src.kernels.binding import Float32Delta
from pkjax._src.kernels.dot_product import NTK, Chebyshev, Constant, Features, Linear
from pkjax._src.kernels.gram import Expansion
from pkjax._src.kernels.stationary import Delta, Gaussian, Laplace, Matern32, Matern52, PowerLaw, StateAction
from pkjax._src.learning.confidence_sets import RewardSamples
from pkjax._src.learning.learned import Learned
from pkjax._src.learning.online_run import OnlineHistory, OnlineRun
from pkjax._src.learning.q_function import GreedyPolicy, QParameters, StateActionBasis
from pkjax._src.learning.regret_bounds import RegretBound, RegretStatistics
from pkjax._src.logs.transitions import Transitions
from pkjax._src.mdp.finite_mdp import FiniteMDP
from pkjax._src.mdp.networks import DefaultNetwork
from pkjax._src.mdp.policies import NetworkPolicy, TablePolicy, TableValues
from pkjax._src.measures import Measure
from pkjax._src.offline.balancing_weights import RidgePath
from pkjax._src.offline.coverage_problem import CoverageProblem
from pkjax._src.offline.coverage_result import Coverage
from pkjax._src.offline.empirical_mdp import IndexedActionKernel
from pkjax._src.offline.estimate import Estimate, Sensitivity
from pkjax._src.offline.interval_model import DifferenceModel, IntervalModel, PartialSupportModel
from pkjax._src.regression.fit import Fit
from pkjax._src.response.barron_space import Barron, Neurons
from pkjax._src.response.brackets import Response
from pkjax._src.response.lp_space import Combination, Lp
from pkjax._src.response.response import BanachResponse
from pkjax._src.search.density_ratio import DensityRatio
from pkjax._src.search.families import Listed, Points, Union
from pkjax._src.search.upper_bounds import Multipliers
from pkjax._src.search.worst_case import WorstCase
from pkjax._src.solvers.ridge_solvers import SolverStats
from pkjax._src.theory.assumptions import BellmanCheck, Concentrability
from pkjax._src.theory.eigenvalue_bounds import EigenvalueBounds
from pkjax._src.theory.examples import HomingPolicy, SphereWalk
from pkjax._src.theory.family_complexity import FamilyComplexity, SamplerResponse
from pkjax._src.theory.lower_bounds import HardPair, Trials
from pkjax._src.theory.rates import Decay, Errors, RegretLink
from pkjax._src.theory.sample_complexity import Budget
from pkjax._src.theory.samplers import FixedSampler, ProbingSampler, TwoStageSampler
from pkjax._src.theory.spectra import Eigenfunctions, Spectrum

FORMAT_VERSION = 3


class _SavedType(NamedTuple):
    """`name` and the fields' saved names are part of the format. The class and its attributes are not.

    Fields are separated by spaces. After renaming an attribute, write its field as `saved_name=attribute`.
    """

    name: str
    cls: type
    fields: str
    # The fields that later versions of the format added. In an older file they take their defaults.
    added_fields: Mapping[int, str] = {}

    def get_attributes(self, version: int = FORMAT_VERSION) -> dict[str, str]:
        """Map the saved name of each field in a file of this version to its attribute."""
        added = (fields for since, fields in self.added_fields.items() if since <= version)
        entries = (entry.split("=") for entry in " ".join([self.fields, *added]).split())
        return {entry[0]: entry[-1] for entry in entries}


_SAVED_TYPES = (
    _SavedType(
        "BanachResponse",
        BanachResponse,
        "lower _upper eps worst_case_rounding value converged _g _witness",
        {3: "stats"},
    ),
    _SavedType("Barron", Barron, "neurons"),
    _SavedType("Baseline", Baseline, "lower upper matching_budget least_budget"),
    _SavedType("BellmanCheck", BellmanCheck, "expansion reward_norm worst step optimal_norms"),
    _SavedType("Box", Box, "low high", {3: "feature_names"}),
    _SavedType("Budget", Budget, "least enough design level", {3: "assumed_peak proved"}),
    _SavedType("Cauchy", Cauchy, ""),
    _SavedType(
        "Certificate",
        Certificate,
        "witnesses mixture level=seminorm_lower_bound exposure=max_mean_square",
        {2: "multipliers family functions"},
    ),
    _SavedType("Chebyshev", Chebyshev, "centre radius degree"),
    _SavedType("Combination", Combination, "kernel coefficients width", {2: "column_names"}),
    _SavedType(
        "Complexity",
        Complexity,
        "lower _upper eps worst_case_rounding level assumed_peak design found certificate",
        {2: "interrupted", 3: "design_policy"},
    ),
    _SavedType("Concentrability", Concentrability, "lower upper p"),
    _SavedType("Constant", Constant, ""),
    _SavedType(
        "CountDynamics",
        CountDynamics,
        "action_space starts column_names action_names history_share states step_boundaries pairs "
        "successors counts reward_means reward_variances prior_count",
    ),
    _SavedType(
        "Coverage",
        Coverage,
        "value lower upper level eps source assumptions policy step rho witness states shares indices "
        "visits _survey=_problem _key",
        {3: "actions column_names action_names environment_steps"},
    ),
    _SavedType("Decay", Decay, "slope low high scale level n values"),
    _SavedType("DefaultNetwork", DefaultNetwork, "centre=observation_mean spread=observation_std space"),
    _SavedType("Delta", Delta, ""),
    _SavedType("DensityRatio", DensityRatio, "base bound p"),
    _SavedType("DifferenceModel", DifferenceModel, "treated control radius_ratios"),
    _SavedType(
        "DynamicsCheck",
        DynamicsCheck,
        "errors baseline_errors coverage termination_error replay_errors column_names",
    ),
    _SavedType(
        "Eigenfunctions",
        Eigenfunctions,
        "kernel points homes=block_indices coefficients",
        {2: "column_names"},
    ),
    _SavedType(
        "EigenvalueBounds",
        EigenvalueBounds,
        "lower upper any_design printed n count",
        {3: "any_design_on_domain proved"},
    ),
    _SavedType("EncodedKernel", EncodedKernel, "kernel encoder"),
    _SavedType("Errors", Errors, "n errors rate level source bounds"),
    _SavedType(
        "Estimate",
        Estimate,
        "value bias_part noise_part weights level kernel radius noise method assumptions "
        "_recipe=_interval_model",
        {3: "unsupported_mass _limits _value_range"},
    ),
    _SavedType(
        "Evidence",
        RegretStatistics,
        "radii rewards=reward_range size=max_feature_norm readings=reward_samples",
        {3: "extreme_means"},
    ),
    _SavedType("Expansion", Expansion, "kernel points coefficients", {2: "column_names"}),
    _SavedType(
        "FamilyComplexity",
        FamilyComplexity,
        "lower upper n design members fixed probing probing_upper",
        {3: "radius"},
    ),
    _SavedType("Features", Features, "apply params"),
    _SavedType(
        "FiniteMDP", FiniteMDP, "transitions initial horizon rewards features ends", {3: "feature_names"}
    ),
    _SavedType("Fit", Fit, "function offset norm radius ridge converged", {3: "stats"}),
    _SavedType("FixedSampler", FixedSampler, "n design steps"),
    _SavedType("Gaussian", Gaussian, "lengthscale"),
    _SavedType(
        "GreedyPolicy",
        GreedyPolicy,
        "basis values features",
        {2: "column_names", 3: "is_discounted is_stationary action_names"},
    ),
    _SavedType("HardPair", HardPair, "null alternative step gap divergence proved member plan n noise"),
    _SavedType("HomingPolicy", HomingPolicy, "target delta"),
    _SavedType("InputEncoder", InputEncoder, "space means scales max_step"),
    _SavedType(
        "KernelDynamics",
        KernelDynamics,
        "action_space starts column_names action_names history_share kernel encoder transition "
        "termination reward output_means output_scales observation_limits "
        "reward_limits ellipse_columns ellipse_frames is_integer is_indicator "
        "category_groups states support",
    ),
    _SavedType("Laplace", Laplace, "lengthscale"),
    _SavedType(
        "Learned",
        Learned,
        "_values _table _value queries kernel radius rank design reward _evidence=_regret_statistics",
    ),
    _SavedType("Linear", Linear, ""),
    _SavedType("Listed", Listed, "measures"),
    _SavedType("Lp", Lp, "p features"),
    _SavedType("Matern32", Matern32, "lengthscale"),
    _SavedType("Matern52", Matern52, "lengthscale"),
    _SavedType("Measure", Measure, "points weights", {2: "column_names", 3: "normalized=_is_normalized"}),
    _SavedType("Multipliers", Multipliers, "log_ridges vectors ends=final_steps"),
    _SavedType("NTK", NTK, ""),
    _SavedType("NetworkPolicy", NetworkPolicy, "network params aim=target_step noise space horizon features"),
    _SavedType("Neurons", Neurons, "rows"),
    _SavedType("OnlineHistory", OnlineHistory, "steps responses values"),
    _SavedType("OnlineRun", OnlineRun, "transitions policy returns episode_ends history interruption"),
    _SavedType(
        "PairBasis",
        StateActionBasis,
        "kernel centres=centers space crossed=grid_action_count tabular=is_tabular",
    ),
    _SavedType(
        "PartialSupportModel", PartialSupportModel, "whole supported unsupported_limits is_range_stated"
    ),
    _SavedType(
        "Path",
        RidgePath,
        "nodes=eigenvalues ones=ones_coordinates target=target_coordinates data=outcome_coordinates "
        "square=target_squared_norm mass=target_mass slip=rounding_coefficients",
    ),
    _SavedType("Points", Points, "points", {2: "column_names"}),
    _SavedType("PowerLaw", PowerLaw, "alpha"),
    _SavedType(
        "Prediction", Prediction, "next_observations next_observations_std rewards rewards_std termination"
    ),
    _SavedType(
        "Predictor",
        Predictor,
        "centers lengthscales coefficients split_features thresholds left depths slopes offsets noise "
        "noise_ranges noise_variances",
    ),
    _SavedType(
        "ProbingSampler",
        ProbingSampler,
        "n places=probe_queries counts chances=outcome_probabilities designs confusion",
    ),
    _SavedType("Product", Product, "left right"),
    _SavedType("Readings", RewardSamples, "mdp counts means noise", {3: "is_pooled"}),
    _SavedType(
        "Recipe",
        IntervalModel,
        "path origin=outcome_mean unit=outcome_scale spread=noise_margin sampling=sampling_margin",
    ),
    _SavedType("RegretBound", RegretBound, "value level method assumptions trivial"),
    _SavedType("RegretLink", RegretLink, "regret value_error norms"),
    _SavedType(
        "Response", Response, "lower _upper eps worst_case_rounding value converged _g _witness", {3: "stats"}
    ),
    _SavedType("SamplerResponse", SamplerResponse, "lower upper proved member"),
    _SavedType("Scaled", Scaled, "scale kernel"),
    _SavedType("Sensitivity", Sensitivity, "radius value low high"),
    _SavedType("SingleDelta", Float32Delta, ""),
    _SavedType("SolverStats", SolverStats, "step_count solver_index bit_count solver_names"),
    _SavedType(
        "Spectrum",
        Spectrum,
        "eigenvalues multiplicities rest _rest_mean=_tail_mean reach=max_sample_count "
        "_functions=_eigenfunctions",
    ),
    _SavedType("Sphere", Sphere, "columns=column_count"),
    _SavedType("SphereWalk", SphereWalk, "dim horizon delta"),
    _SavedType("StateAction", StateAction, "state_kernel action_kernel action_dims"),
    _SavedType("StepValues", QParameters, "coefficients offset floor=unsupported_value"),
    _SavedType("Sum", Sum, "left right"),
    _SavedType("Support", Support, "whitener centers radius limits exit_probability"),
    _SavedType("Survey", CoverageProblem, "family nu kernel steps rows=row_count", {3: "distributions"}),
    _SavedType("TablePolicy", TablePolicy, "table features", {3: "scales actions is_discounted"}),
    _SavedType("TableValues", TableValues, "table features"),
    _SavedType("Tabled", IndexedActionKernel, "kernel actions"),
    _SavedType(
        "Transitions",
        Transitions,
        "observations actions rewards next_observations terminated action_space steps episodes states "
        "tabular=is_tabular",
        {2: "column_names", 3: "start_mask propensities action_names censored"},
    ),
    _SavedType("Trials", Trials, "errors threshold least_failure", {3: "proved"}),
    _SavedType("TwoStageSampler", TwoStageSampler, "n design steps"),
    _SavedType("Union", Union, "families"),
    _SavedType("Witnesses", Witnesses, "kernel batches scale centres=centers balance=weighted_g"),
    _SavedType(
        "WorstCase",
        WorstCase,
        "lower _upper eps worst_case_rounding level assumed_peak value converged rho _response "
        "policy step params part index _history",
        {3: "environment_steps"},
    ),
)
SAVED_TYPE_BY_NAME = {saved_type.name: saved_type for saved_type in _SAVED_TYPES}
SAVED_TYPE_BY_CLASS = {saved_type.cls: saved_type for saved_type in _SAVED_TYPES}


def is_saved_type(value: object) -> bool:
    return type(value) in SAVED_TYPE_BY_CLASS


def get_saved_fields(value: object) -> dict[str, Any]:
    """Return the fields of an instance of a saved type, by their saved names."""
    return {
        name: getattr(value, attribute)
        for name, attribute in SAVED_TYPE_BY_CLASS[type(value)].get_attributes().items()
    }
