"""The typed job schema, and reading a job file."""
