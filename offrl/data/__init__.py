"""Dialogues: reading them from any export, cleaning, splitting and storing them."""
