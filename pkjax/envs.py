"""Adapters for other libraries' environments."""

from pkjax._src.envs.collection import collect, score
from pkjax._src.envs.simulator_adapters import simulator
from pkjax._src.envs.tabular_adapters import finite

__all__ = ["collect", "finite", "score", "simulator"]
