"""Collect-and-train rounds."""
