"""The kinds of stage, with the fingerprint of each."""
