"""Choosing what to show an agent."""
