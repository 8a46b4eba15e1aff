"""The HTTP app, its batching, and the log of what agents did."""
