"""Constrained kernel regression, eq. (16)."""
