"""From each kind of job to its stages."""
