"""Engines that turn prompts into replies, behind one protocol."""
