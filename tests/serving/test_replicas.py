"""Two replicas on the real Ray Serve, under load."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from benchmarks.replicas import Replicas, under_load
from offrl.evaluation.online.served_log import served_turns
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


def test_replicas_share_ids_serve_the_pages_and_answer_429_when_full(toy_run, tmp_path):
    with Replicas(toy_run / "models/tf", str(tmp_path / "log.jsonl"), "--capacity", "1") as replicas:
        client = httpx.Client(base_url=replicas.url, timeout=120, trust_env=False)
        assert [client.get(path).status_code for path in ("/", "/offrl.js", "/apps/chatwoot")] == [200] * 3
        name = client.post("/suggest", json={"messages": CHATS[0]}, headers={"X-Session-Id": "a"}).json()["id"]
        for session in "bcdefgh":
            answer = client.post("/feedback", json={"id": name, "sent": toy.USUAL}, headers={"X-Session-Id": session})
            assert answer.json() == {"stored": True}
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(lambda _: client.post("/suggest", json={"messages": CHATS[0]}), range(96)))
    assert {answer.status_code for answer in answers} == {200, 429}
    assert [turn.used for turn in served_turns(str(tmp_path / "log.jsonl"))] == [0]
