"""The stage that learns which macro agents pick."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Self

from offrl.core.config.macros import Macro
from offrl.core.storage.stage import StageFolder
from offrl.core.versions import versioned
from offrl.data.shards import Shard, examples_of
from offrl.pipeline.graph import Graph, Stage
from offrl.pipeline.resources import ResourcePlan
from offrl.pipeline.runner import Runner
from offrl.pipeline.stages.ingest import Data


@dataclass(frozen=True)
class MacroSpec:
    """All that a worker needs to train the ranker."""

    macros: tuple[Macro, ...]
    train: list[Shard]
    dev: list[Shard]
    seed: int

    def learn(self, store: StageFolder) -> None:
        from offrl.suggest.macros.learning import learn_macros
        from offrl.suggest.macros.ranker import FILES

        began = time.monotonic()
        train, dev = ((example.dialogue for example in examples_of(shards)) for shards in (self.train, self.dev))
        ranker = learn_macros(train, dev, self.macros, self.seed)
        with store.folder.filling() as path:
            ranker.save(path)
        store.publish(list(FILES), seconds=time.monotonic() - began)


@dataclass(frozen=True, eq=False)
class MacroStage(Stage):
    """It needs no language model, so all of a job's models share it."""

    spec: MacroSpec

    @classmethod
    def run(cls, stages: Sequence[Self], resources: ResourcePlan, runner: Runner) -> None:
        work = [partial(stage.spec.learn, stage.store) for stage in stages]
        list(runner.pipe([(resources.pool, partial(methodcaller, "__call__"))], work))


def learn_picks(graph: Graph, data: Data, seed: int) -> MacroStage:
    spec = MacroSpec(data.macros, data.shards_with_fields("train"), data.shards_with_fields("dev"), seed)
    macros = [macro.model_dump(mode="json") for macro in data.macros]
    identity = versioned("macros", [macros, data.with_fields["train"].key, data.with_fields["dev"].key, seed])
    return graph.add("learn macros", "macros", identity, partial(MacroStage, needs=[], spec=spec))
