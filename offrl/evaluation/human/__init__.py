"""Sheets for people to rate replies on, and the statistics of their ratings."""
