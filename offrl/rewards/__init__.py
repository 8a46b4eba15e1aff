"""BERTScore, BLEURT, the strict click and users' reward functions."""
