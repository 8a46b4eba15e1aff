"""Settings, storage and errors, which every other package uses."""
