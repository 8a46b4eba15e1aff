"""Dialogues: the type, its readers, and splits."""
