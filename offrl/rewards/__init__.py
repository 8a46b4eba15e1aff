"""BERTScore and users' reward functions."""
