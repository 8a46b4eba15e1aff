"""Stages, the run folder, reuse and resume."""
