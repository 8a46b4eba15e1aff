"""Metrics of replies, and the baselines that they are compared with."""
