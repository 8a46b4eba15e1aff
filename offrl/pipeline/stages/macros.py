"""The stage that learns which macro agents pick."""

import time
from collections.abc import Sequence
from functools import partial

from offrl.core.config.macros import Macro
from offrl.core.storage.stage import StageFolder
from offrl.core.versions import versioned
from offrl.data.shards import Shard, examples_of
from offrl.models.devices import DeviceSpec
from offrl.pipeline.graph import Graph
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.ingest import Data
from offrl.suggest.macros.learning import learn_macros
from offrl.suggest.macros.ranker import FILES


def _learn(data: Sequence[list[Shard]], macros: Sequence[Macro], seed: int, store: StageFolder, _: DeviceSpec) -> None:
    began = time.monotonic()
    train, dev = ((example.dialogue for example in examples_of(shards)) for shards in data)
    ranker = learn_macros(train, dev, macros, seed)
    with store.folder.filling() as path:
        ranker.save(path)
    store.publish(list(FILES), seconds=time.monotonic() - began)


def learn_picks(graph: Graph, data: Data, seed: int) -> CallStage:
    """Adds the stage that trains the macro ranker, which all of a job's models share."""
    work = partial(_learn, list(map(data.shards_with_fields, ("train", "dev"))), data.macros, seed)
    macros = [macro.model_dump(mode="json") for macro in data.macros]
    identity = versioned("macros", [macros, data.with_fields["train"].key, data.with_fields["dev"].key, seed])
    return graph.add("learn macros", "macros", identity, partial(CallStage, needs=[], work=work))
