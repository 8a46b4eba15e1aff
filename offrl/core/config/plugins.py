"""Methods and rewards that installed packages add through entry points."""

from importlib.metadata import entry_points

METHODS = "offrl.methods"
REWARDS = "offrl.rewards"


def installed(group: str) -> dict[str, str]:
    """Maps each plugin's name to its module:function. Nothing is imported until a job uses it."""
    return {entry.name: f"{entry.module}:{entry.attr}" for entry in entry_points(group=group)}
