"""Manifests and atomic publishing on any file system."""
