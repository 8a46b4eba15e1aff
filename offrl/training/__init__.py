"""The one training loop, its checkpoints and its optimiser back ends."""
