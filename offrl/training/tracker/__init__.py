"""Dialogue state tracking with T5, after Lee et al. (2021)."""
