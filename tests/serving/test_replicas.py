"""Two replicas on the real Ray Serve, under load."""

import shutil

import pytest

from benchmarks.replicas import Replicas, under_load
from tests.support import toy

pytestmark = pytest.mark.cluster
CHATS = [[{"role": "user", "content": question}] for question in toy.QUESTIONS]


def test_a_killed_replica_and_a_new_model_lose_no_request_and_store_no_feedback_twice(toy_run, tmp_path, s3):
    live = tmp_path / "live"
    live.symlink_to(toy_run / "models/tf")
    with Replicas(live, "s3://bucket/clicks/", "--explore") as replicas:
        steady = under_load(replicas, CHATS, lambda: None, 6)
        killed = under_load(replicas, CHATS, replicas.kill_one, 4)
        before = replicas.fingerprints()
        live.unlink()
        shutil.copytree(toy_run / "models/dt", live)
        rolled = under_load(replicas, CHATS, replicas.roll, 4)
        after = replicas.fingerprints()
    print(steady, killed, rolled, sep="\n")
    assert steady["turns_logged_with_their_lists"] == steady["turns"] > 0  # so each stayed with one replica
    assert (killed["requests_lost"], killed["feedback_lost"], killed["feedback_stored_twice"]) == (0, 0, 0)
    assert (rolled["retries"], rolled["requests_lost"], rolled["feedback_lost"]) == (0, 0, 0)
    assert len(before) == len(after) == 1 and after != before
