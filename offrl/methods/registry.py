"""Each method's `kind` in a job file."""

from typing import Any

from offrl.methods.dpo import DpoMethod
from offrl.methods.dt import DtMethod
from offrl.methods.grpo import GrpoMethod
from offrl.methods.ilql import IlqlMethod
from offrl.methods.method import Method
from offrl.methods.mrt import MrtMethod
from offrl.methods.ppo import PpoMethod
from offrl.methods.quark import QuarkMethod
from offrl.methods.tf import TfAllMethod, TfMethod, TfTopMethod

METHODS: dict[str, type[Method[Any]]] = {
    "tf": TfMethod,
    "tf_all": TfAllMethod,
    "tf_top": TfTopMethod,
    "dt": DtMethod,
    "ilql": IlqlMethod,
    "dpo": DpoMethod,
    "mrt": MrtMethod,
    "quark": QuarkMethod,
    "ppo": PpoMethod,
    "grpo": GrpoMethod,
}
