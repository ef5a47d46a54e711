"""Families of distributions, and the supremum of the response over one."""
