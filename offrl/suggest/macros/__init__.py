"""Macros: a team's own replies, ranked as its agents pick them and filled from what they can see."""
