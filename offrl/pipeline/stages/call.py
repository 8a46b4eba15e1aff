"""A stage whose work is one call on one worker."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Self

from offrl.core.storage.stage import StageFolder
from offrl.models.devices import DeviceSpec
from offrl.pipeline.graph import Stage
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Runner

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CallStage(Stage):
    """`work` fills the stage's folder, and publishes it."""

    work: Callable[[StageFolder, DeviceSpec], None]

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        left = [stage for stage in stages if not stage.finished()]
        log.info("Running %s", ", ".join(stage.title for stage in left))
        calls = [partial(stage.work, stage.store, resources.device) for stage in left]
        list(runner.pipe([(resources.pool, partial(methodcaller, "__call__"))], calls))
