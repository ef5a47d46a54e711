"""Logged transitions: their columns, row order and episode boundaries."""
