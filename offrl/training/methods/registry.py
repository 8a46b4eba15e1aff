"""Every method, by its `kind` in a job file. To add one, name its module here."""

from importlib import import_module

from offrl.core.config.training import Training
from offrl.training.methods.spec import MethodSpec

_MODULES = ("tf", "dt", "ilql", "dpo", "mrt", "quark", "ppo", "grpo", "click", "plugin", "awr", "value")
METHODS: dict[str, MethodSpec] = {
    spec.kind: spec for name in _MODULES for spec in import_module(f"{__package__}.{name}").SPECS
}


def spec_of(settings: Training) -> MethodSpec:
    return next(spec for spec in METHODS.values() if spec.settings is type(settings))
