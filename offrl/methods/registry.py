"""Each method's `kind` in a job file."""

from typing import Any

from offrl.methods.dpo import Dpo
from offrl.methods.dt import Dt
from offrl.methods.grpo import Grpo
from offrl.methods.ilql import Ilql
from offrl.methods.method import Method
from offrl.methods.mrt import Mrt
from offrl.methods.ppo import Ppo
from offrl.methods.quark import Quark
from offrl.methods.tf import Tf, TfAll, TfTop

METHODS: dict[str, type[Method[Any]]] = {
    "tf": Tf,
    "tf_all": TfAll,
    "tf_top": TfTop,
    "dt": Dt,
    "ilql": Ilql,
    "dpo": Dpo,
    "mrt": Mrt,
    "quark": Quark,
    "ppo": Ppo,
    "grpo": Grpo,
}
