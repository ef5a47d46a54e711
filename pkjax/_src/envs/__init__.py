"""Adapters for other libraries' environments."""
