"""Trying a GPU job on a laptop: its memory on paper, and its whole plan on tiny models."""
