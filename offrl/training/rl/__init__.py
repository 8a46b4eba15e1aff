"""Online reinforcement learning: rounds of rollouts, updates and weight syncs."""
