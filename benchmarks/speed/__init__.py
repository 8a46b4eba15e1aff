"""offrl beside its peers, on the same rows, model, threads and precision. docs/results.md has the method."""
