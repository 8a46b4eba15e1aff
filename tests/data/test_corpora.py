"""Real samples against counts made here from their raw JSON, and downloads from a local server."""

import gzip
import json
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import offrl
from offrl.core.config.data import Data
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.data.public import CORPORA
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning


def raw(path):
    text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())
    return [json.loads(line) for line in text.splitlines()] if ".jsonl" in path.name else json.loads(text)


def turns(key, speaker, text):
    return lambda records: [[(turn[speaker], turn[text]) for turn in record[key]] for record in records]


SAMPLES = {
    "abcd/*.jsonl.gz": turns("messages", "role", "content"),
    "multiwoz/*/dialogues*": turns("turns", "speaker", "utterance"),
    "sgd/*/dialogues*": turns("turns", "speaker", "utterance"),
    "taskmaster4/data*": turns("utterances", "speaker", "text"),
    "formats/abcd_sample.json": turns("original", 0, 1),
    "formats/multiwoz21.json": lambda r: [
        [(("user", "agent")[n % 2], t["text"]) for n, t in enumerate(d["log"])] for d in r.values()
    ],
    "formats/multiwoz22.json": turns("turns", "speaker", "utterance"),
    "formats/taskmaster1.json": lambda record: turns("utterances", "speaker", "text")([record]),
    "formats/taskmaster3.json": turns("utterances", "speaker", "text"),
    "formats/sharegpt_tools.json.gz": turns("conversations", "from", "value"),
    "formats/openai_tool_calls.json.gz": turns("traj", "role", "content"),
}


@pytest.mark.parametrize("pattern", SAMPLES)
def test_every_sample_gives_its_customer_and_agent_messages(real_data, pattern):
    speakers = {
        "user": {"user", "USER", "customer", "human"},
        "assistant": {"assistant", "ASSISTANT", "agent", "SYSTEM", "gpt"},
    }
    expected = [dialogue for path in sorted(real_data.glob(pattern)) for dialogue in SAMPLES[pattern](raw(path))]
    found = list(offrl.read(real_data / (pattern if pattern.startswith("formats") else pattern.split("/")[0])))
    assert len(found) == len(expected) > 0
    for role, names in speakers.items():
        wanted = [
            text for dialogue in expected for speaker, text in dialogue if speaker in names and text and text.strip()
        ]
        assert [m["content"] for dialogue in found for m in dialogue["messages"] if m["role"] == role] == wanted


@pytest.mark.parametrize(("name", "expected"), [("abcd", [15138, 1404, 2411]), ("multiwoz", [10261, 732, 1448])])
def test_splits_have_their_documented_agent_turns(real_data, name, expected):
    counts = Counter()
    for split, dialogue in Splitter(Data(path=str(real_data / name)), Cleaning()):
        counts[split] += len(dialogue.agent_turns)
    assert [counts[split] for split in ("train", "dev", "test")] == expected


def test_both_multiwoz_versions_give_states_under_the_same_names(real_data):
    old, new = (next(offrl.read(real_data / f"formats/multiwoz2{n}.json"))["messages"] for n in (1, 2))
    assert old[4]["state"].items() >= {"hotel-parking": ["yes"], "hotel-bookday": ["tuesday"]}.items()
    assert "hotel-area" not in old[4]["state"]
    assert new[0]["state"] == {"restaurant-area": ["centre"], "restaurant-food": ["chinese"]}


def test_the_sample_tables_give_their_stated_answers(real_data):
    for name, expected in raw(real_data / "tables/expected.json").items():
        found = ([[m["role"], m["content"]] for m in d["messages"]] for d in offrl.read(real_data / "tables" / name))
        if isinstance(expected, dict):
            with pytest.raises(UserError, match=expected["error_mentions"]):
                list(found)
        else:
            assert sorted(found) == sorted(expected)


def test_logged_rewards_are_kept_and_calls_without_text_are_counted(real_data):
    rows = [row for path in sorted(real_data.glob("taskmaster3-rewards/*.gz")) for row in raw(path)]
    expected = [
        (reply["text"], row["reward"])
        for row in rows
        if (reply := json.loads(row["generation"])).get("text", "").strip()
    ]
    splitter = Splitter(Data(path=str(real_data / "taskmaster3-rewards")), Cleaning())
    assert [(c.text, c.measures["logged"]) for _, dialogue in splitter for c in dialogue.logged] == expected
    assert splitter.reader.counts["suggestions with no text dropped"] == len(rows) - len(expected)


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site"))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(name, content):
        corpus = CORPORA[name]
        folder = Folder.at(tmp_path / "site" / corpus.repository / corpus.commit / corpus.folder)
        for index, file in enumerate(corpus.files):
            if (value := content(index)) is not None:
                folder.write(file, (gzip.compress if file.endswith(".gz") else bytes)(json.dumps(value).encode()))
        return Splitter(Data(name=name, mirror=f"http://127.0.0.1:{server.server_port}"), Cleaning())

    yield publish
    server.shutdown()
    server.server_close()


def test_abcd_keeps_its_official_splits_and_is_downloaded_once(publisher, tmp_path):
    splits = {
        name: [{"convo_id": n, "original": [["agent", name], ["action", "x"]]}]
        for n, name in enumerate(["train", "dev", "test"])
    }
    splitter = publisher("abcd", lambda _: splits)
    expected = [("train", "0"), ("dev", "1"), ("test", "2")]
    assert [(split, dialogue.id) for split, dialogue in splitter] == expected
    path = next(tmp_path.glob("site/**/*.gz"))
    assert [
        (split, d.id) for split, d in Splitter(Data(path=str(path), dev_share=0.49, test_share=0.49), Cleaning())
    ] == expected
    url = f"{splitter._data.mirror}/{path.relative_to(tmp_path / 'site')}"
    assert len(list(offrl.read(url))) == 3
    path.unlink()
    assert len(list(splitter)) == 3


def test_a_failed_download_is_named_and_continues_later(publisher):
    def content(index):
        return [{"dialogue_id": str(index), "turns": [{"speaker": "SYSTEM", "utterance": str(index)}]}]

    with pytest.raises(UserError, match=r"train/dialogues_003\.json.*404"):
        list(publisher("multiwoz", lambda index: None if index == 3 else content(index)))
    assert Counter(split for split, _ in publisher("multiwoz", content)) == {"train": 17, "dev": 2, "test": 2}


def test_a_proxys_page_is_never_cached_and_a_cached_one_is_replaced(publisher, tmp_path):
    with pytest.raises(UserError, match="something other than the corpus"):
        list(publisher("abcd", lambda _: {"error": "Sign in"}))
    splitter = publisher("abcd", lambda _: {"train": [{"convo_id": 1, "original": [["agent", "hi"]]}]})
    assert len(list(splitter)) == 1
    next(tmp_path.glob("**/offrl/abcd-*/*.gz")).write_text("<html>Sign in</html>")
    assert len(list(splitter)) == 1


def test_taskmaster_4s_api_calls_are_tool_messages(real_data):
    messages = [message for dialogue in offrl.read(real_data / "taskmaster4") for message in dialogue["messages"]]
    calls = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
    assert (len(calls), calls[0]["name"], set(calls[0])) == (12_522, "get_menu_items", {"name", "request", "response"})


def test_taskmaster_3_gets_the_papers_split(publisher):
    def content(index):
        return [
            {"conversation_id": n, "utterances": [{"speaker": "assistant", "text": str(n)}]}
            for n in (2 * index, 2 * index + 1)
        ]

    found = {int(dialogue.id): split for split, dialogue in publisher("taskmaster3", content)}
    assert [found[n] for n in np.random.RandomState(42).permutation(40)] == ["train"] * 32 + ["dev"] * 4 + ["test"] * 4
