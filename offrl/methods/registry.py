"""Each method's `kind` in a job file."""

from typing import Any

from offrl.methods.dt import Dt
from offrl.methods.method import Method
from offrl.methods.tf import Tf, TfAll, TfTop

METHODS: dict[str, type[Method[Any]]] = {
    "tf": Tf,
    "tf_all": TfAll,
    "tf_top": TfTop,
    "dt": Dt,
}
