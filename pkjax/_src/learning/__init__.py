"""Algorithms 2 and 3, and bounds on their regret."""
