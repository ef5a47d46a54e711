"""Exploration and learning in an environment that offers only reset and step."""
