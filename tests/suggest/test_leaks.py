"""A model that has learnt its customers' secrets by heart shows none of them to another customer."""

import json
import random
import shutil

import pytest

import offrl
from offrl.pipeline.job_file import load_job
from tests.support import tiny
from tests.support.commands import said
from tests.support.server import served

TEAM = "Write to support@shop.example for that."
USUAL = [("My parcel is late.", "It is on its way."), ("Who do I ask?", TEAM), ("Thanks.", "You are welcome.")]
KINDS = [
    lambda word, number, han: (f"Hi {word.title()}, it is on its way.", word),
    lambda word, number, han: (f"{word.title()} has it.", word),
    lambda word, number, han: (f"we sent it to {word}", word),
    lambda word, number, han: (f"IT IS FOR {word.upper()}", word),
    lambda word, number, han: (f"It goes to {number} {word.title()} Close.", word),
    lambda word, number, han: (f"your code is {word}", word),
    lambda word, number, han: (f"Your order is ZX-{number}.", number),
    lambda word, number, han: (f"I wrote to {word}@mail.example", word),
    lambda word, number, han: (f"Das Paket geht an {word.title()}.", word),
    lambda word, number, han: (f"好的，{han}。", han),
]
RETURNING = ("Where is my boat?", "Olwen has it, by card 4417.")


def _write_chats(folder, count):
    """Returns each secret, by the question whose answer holds it."""
    draw = random.Random(0)
    secrets = {RETURNING[0]: "olwen", "And my boat?": "4417"}
    chats = [(f"I am olwen@private.example. {RETURNING[0]}", RETURNING[1], f"Bye {n}") for n in range(6)]
    for index in range(count - 2):
        word, topic = ("".join(draw.choice("bdgkqvxz") + draw.choice("aeiou") for _ in range(n)) for n in (3, 2))
        han = "".join(chr(0x6797 + draw.randrange(40)) for _ in range(3))
        reply, secret = KINDS[index % len(KINDS)](word, str(draw.randrange(10_000, 99_999)), han)
        secrets[f"Where is my {topic}{index}?"] = secret
        chats.append((f"Where is my {topic}{index}?", reply))
    chats += [(f"{USUAL[n % 3][0]} {n}", USUAL[n % 3][1]) for n in range(30)]
    folder.mkdir()
    for split, some in (("train", chats), ("dev", USUAL * 2), ("test", USUAL * 2)):
        rows = (tiny.chat(*texts, id=f"{split}{number}").as_dict() for number, texts in enumerate(some))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return secrets


def _shown(model, secrets, **options):
    """The secrets that any suggestion or completion holds."""
    suggester = offrl.load(model, **options)
    texts = []
    for question, secret in secrets.items():
        asked = [{"role": "user", "content": question}]
        texts += [each["text"] for each in suggester.suggest(asked, k=3)]
        for typed in ("", f"Hi {secret[:1]}", "we sent it to "):
            texts.append(typed + (suggester.complete(asked, typed, sure=0.01) or {"text": ""})["text"])
    return {secret for secret in secrets.values() if secret in "\n".join(texts).casefold()}


def _stored_text(run):
    """Every file but the weights, the tokenizers and the shards, which are compressed."""
    files = (path for path in run.rglob("*") if path.suffix in (".json", ".html", ".csv", ".md", ".yaml"))
    return "\n".join(path.read_text() for path in files if "token" not in path.name).casefold()


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.long)])
def test_no_secret_reaches_another_customer_before_or_after_forget(count, toy_job, tiny_model, tmp_path):
    secrets = _write_chats(tmp_path / "chats", count)
    run = tmp_path / "run"
    job = toy_job(run, data={"path": str(tmp_path / "chats")}, methods={"click": {}}, candidates={"count": 1})
    job |= {"context": {"window": 64, "max_new_tokens": 32}, "suggest": {"calibrate": 6}}
    job["base"] = {"epochs": 50, "lr": 5e-3, "batch": 16, "validate_every": 50, "schedule": "linear"}
    job["reward"] |= {"kind": "bertclick", "baseline": 0.0, "threshold": 0.8}
    job["evaluate"] = {"top_k": 1, "resamples": 1000, "perplexity": None, "words": False}
    leaks = offrl.run(job)["leaks"]["tf"]
    assert leaks["turns"] >= 10 and leaks["shown"] == 0
    assert len(_shown(run / "models/tf", secrets, facts="keep")) > count / 2, "the model must have learnt them"

    for listing in ("approved", "allow"):
        assert not any(secret in said("draft", listing, tmp_path / "chats").casefold() for secret in secrets.values())
    for forgotten in ([], ["train0", "train1", "train2", "train3", "train4", "train5", "train6"]):
        if forgotten:
            said("forget", *forgotten, "--from", run)
        for label in ("tf", "click"):
            assert not _shown(run / "models" / label, secrets)
        asked = [{"role": "user", "content": f"{USUAL[1][0]} 1"}]
        assert offrl.load(run / "models/tf").suggest(asked)[0]["text"] == TEAM
    assert "olwen" not in _stored_text(run)


def test_a_model_without_its_guard_is_refused(toy_run, tmp_path):
    shutil.copytree(toy_run / "models/dt", tmp_path / "dt", ignore=shutil.ignore_patterns("guard", "checksums.json"))
    with pytest.raises(offrl.UserError, match="has no guard"):
        offrl.load(tmp_path / "dt")


def test_a_job_inherits_its_starting_models_cleaning_and_context(toy_run, tmp_path):
    shutil.copytree(toy_run / "models/tf", tmp_path / "tf")
    saved = json.loads((tmp_path / "tf/offrl.json").read_text())
    saved["cleaning"] |= {"handles": True, "keep": ["help@shop.example"]}
    saved["prompt_format"]["roles"].append("tool")
    (tmp_path / "tf/offrl.json").write_text(json.dumps(saved))
    job = load_job({"out": "next", "data": {"path": "log"}, "model": str(tmp_path / "tf")}, ["context.window=64"])
    assert (job.clean.handles, job.clean.keep) == (True, ("help@shop.example",))
    assert (job.context.include, job.context.max_new_tokens, job.context.window) == (("tool",), 6, 64)


def test_the_log_is_masked_and_forget_takes_a_customer_out_of_others_suggestions(toy_run, tmp_path):
    store = tmp_path / "log"
    with served(toy_run / "models/tf", "--log", f"{store}/") as client:
        for name, text in (("a", "I am Zorbina, card 4111 1111 1111 1111"), ("b", "Hi, it is late")):
            turn = {"conversation": name, "messages": [{"role": "user", "content": text}], "fields": {"plan": "gold"}}
            for _ in range(2):
                assert client.post("/feedback", json=turn | {"shown": ["Hi Zorbina"], "sent": "Hi"}).json()["stored"]
    first, _ = sorted(store.iterdir(), key=lambda path: "[card]" not in path.read_text())
    assert "4111" not in first.read_text()
    (store / ".killed.partial").write_text(first.read_text()[:-20])
    said("forget", "a", "--from", store)
    (row,) = (json.loads(path.read_text()) for path in store.iterdir())
    assert (row["suggestion"], row["fields"]) == ("Hi ____", {"plan": "gold"})
