"""Estimates, intervals and coverage from logged data."""
