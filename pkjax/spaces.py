"""Spaces of functions that are not Hilbert spaces, for `response(..., space=)`."""

from pkjax._src.response.barron_space import Barron
from pkjax._src.response.lp_space import Lp, Space

__all__ = ["Barron", "Lp", "Space"]
