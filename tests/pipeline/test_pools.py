"""Stages that follow each other in one pool of actors."""

import pytest

import offrl
from offrl.pipeline.runner import InProcess


@pytest.mark.parametrize("order", [list, reversed])
def test_a_chain_of_stages_shares_a_pool_and_a_task_that_comes_too_soon_is_done_later(
    order, toy_job, toy_run, tmp_path, monkeypatch
):
    pools, pipe = [], InProcess.pipe
    monkeypatch.setattr("offrl.pipeline.stages.step._INPUT_SECONDS", 0)
    monkeypatch.setattr(
        InProcess, "pipe", lambda self, roles, items: pools.append(1) or pipe(self, roles, order(items))
    )
    job = toy_job(tmp_path, reuse=[str(toy_run)], methods={})
    results = offrl.run(job, ["evaluate.top_k=2", "suggest.models=[]"])
    assert results["methods"]["tf"]["reward"] == offrl.run(job, ["suggest.models=[]"])["methods"]["tf"]["reward"]
    assert (len(pools) == 1) == (order is list)
