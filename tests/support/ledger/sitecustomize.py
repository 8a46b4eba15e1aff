"""On a test cluster's path: notes each step and shard as it begins, and slows it so that a kill can land inside it."""

import os
import time

import wrapt


def _noting(kind, name):
    def wrapper(real, self, arguments, options):
        if line := name(self, *arguments):
            with open(os.environ["LEDGER"], "a") as ledger:  # noqa: PTH123
                ledger.write(f"{kind} {line}\n")
        time.sleep(0.25)
        return real(*arguments, **options)

    return wrapper


@wrapt.when_imported("offrl.training.learner")
def _steps(module):
    def name(learner, batch, rate, seed):
        return learner.workers.rank == 0 and f"{type(learner.objective).__name__}-{seed}"

    wrapt.wrap_function_wrapper(module, "Learner.update", _noting("step", name))


@wrapt.when_imported("offrl.pipeline.stages.map")
def _shards(module):
    def name(worker, step, shards, folder):
        return "\nshard ".join(f"{folder.uri.rsplit('/', 1)[1]}/{shard.name}" for shard in shards)

    wrapt.wrap_function_wrapper(module, "ShardWorker.process", _noting("shard", name))
