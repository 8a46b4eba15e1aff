"""Each method's `kind` in a job file."""

from typing import Any

from offrl.methods.awr import AwrMethod
from offrl.methods.click import ClickMethod
from offrl.methods.dpo import DpoMethod
from offrl.methods.dt import DtMethod
from offrl.methods.grpo import GrpoMethod
from offrl.methods.ilql import IlqlMethod
from offrl.methods.method import Method
from offrl.methods.mrt import MrtMethod
from offrl.methods.plugin import PluginMethod
from offrl.methods.ppo import PpoMethod
from offrl.methods.quark import QuarkMethod
from offrl.methods.tf import ControlMethod, TfAllMethod, TfMethod, TfTopMethod
from offrl.methods.value import ValueMethod

METHODS: dict[str, type[Method[Any]]] = {
    "tf": TfMethod,
    "control": ControlMethod,
    "tf_all": TfAllMethod,
    "tf_top": TfTopMethod,
    "dt": DtMethod,
    "ilql": IlqlMethod,
    "dpo": DpoMethod,
    "mrt": MrtMethod,
    "quark": QuarkMethod,
    "ppo": PpoMethod,
    "grpo": GrpoMethod,
    "click": ClickMethod,
    "awr": AwrMethod,
    "plugin": PluginMethod,
    "value": ValueMethod,
}
