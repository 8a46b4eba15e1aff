"""offrl beside its peers, on the same rows, model, threads and precision. docs/speed.md has the method."""
