"""Commands that do more than run a job."""
