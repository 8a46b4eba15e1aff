"""`offrl export` and `offrl import`: a dataset goes to other tools, and comes back."""

import json
from collections import Counter

import pytest
from datasets import load_dataset

import offrl
from offrl.core.config.data import Data
from offrl.core.errors import UserError
from offrl.data.splits import Splitter
from offrl.data.text.cleaning import Cleaning
from tests.support import toy
from tests.support.commands import lines, said

HELPFUL = "tests.support.toy:helpful"
IMPORTING = [f"reward.kind={HELPFUL}", "compute.runner=in-process"]


def write_chats(path, has_splits=True):
    """Two agent turns each, with replies from elsewhere and a rating of each."""
    given = [
        {"text": text, "scores": {"stars": str(n), "late": "n/a"}}
        for n, text in enumerate([toy.BAD, toy.GOOD, toy.USUAL, "Go away"])
    ]
    with path.open("w") as file:
        for n in range(30):
            messages = [
                {"role": "system", "content": "a private note"},
                {"role": "assistant", "content": f"hello {n}", "candidates": given},
                {"role": "user", "content": f"{toy.QUESTIONS[n % 3]} {n}"},
                {"role": "assistant", "content": toy.USUAL},
            ]
            split = {"split": "train" if n < 20 else "dev" if n < 24 else "test"} if has_splits else {}
            print(json.dumps({"id": f"c{n}", "messages": messages, "candidates": given, **split}), file=file)
    return path


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imported")
    assert "240 candidates" in said("import", write_chats(folder / "all.jsonl"), "--out", folder / "made", *IMPORTING)
    return folder / "made"


def by_split(path):
    return list(Splitter(Data(path=str(path)), Cleaning()))


def rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
@pytest.mark.parametrize(("kind", "for_a_turn"), [("sft", 1), ("preference", 1), ("unpaired", 3)])
def test_the_hub_library_and_offrl_read_each_export_alike(dataset, tmp_path, kind, for_a_turn, file_format):
    said("export", dataset, "--as", kind, "--out", tmp_path / "out", "--format", file_format)
    loaded = load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    turns = {"train": 21, "validation": 5, "test": 7}  # the opening turn is the same in every chat
    assert loaded.num_rows == {split: count * for_a_turn for split, count in turns.items()}
    assert "private note" not in json.dumps(loaded["train"].to_list())
    first = loaded["train"][0]
    assert first.get("completion", first.get("chosen")) == [{"role": "assistant", "content": toy.GOOD}]

    found = by_split(tmp_path / "out")
    assert Counter(split for split, _ in found) == {"train": 21, "dev": 5, "test": 7}
    dialogue = next(each for _, each in found if len(each.messages) > 2)
    assert dialogue.agent_turns == [2]
    best = {"reward": 1, "stars": 1, HELPFUL: 1}
    if kind == "sft":
        assert {name: dialogue.fields[f"scores.{name}"] for name in best} == best
    else:
        shown = dialogue.messages[-1].extra["shown"]
        assert [(each["reward"], each["scores"]["reward"]) for each in (shown[0], shown[-1])] == [(1, 1), (0, 0)]
        assert shown[0]["scores"] == best


@pytest.mark.parametrize("kind", ["sft", "preference", "unpaired"])
def test_trl_takes_a_step_on_an_export(dataset, tiny_model, tmp_path, kind):
    import trl

    said("export", dataset, "--as", kind, "--out", tmp_path / "out")
    name = {"sft": "SFT", "preference": "DPO", "unpaired": "KTO"}[kind]
    options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = getattr(trl, f"{name}Trainer")(
        model=str(tiny_model("llama", template="plain", positions=512)),
        args=getattr(trl, f"{name}Config")(str(tmp_path / "trained"), gradient_checkpointing=False, **options),
        train_dataset=load_dataset(str(tmp_path / "out"), split="train", cache_dir=str(tmp_path / "cache")),
    )
    assert 0 < trainer.train().training_loss < 20


def test_filters_ranking_and_repeats(dataset, tmp_path):
    def replies(name, *options):
        said("export", dataset, "--as", "sft", "--out", tmp_path / f"{name}.jsonl", *options)
        return Counter(row["completion"][0]["content"] for row in rows(tmp_path / f"{name}.jsonl"))

    assert replies("a", "--best", 2) == {toy.GOOD: 21, toy.USUAL: 21}
    assert replies("b", "--by", "stars") == {"Go away": 21}
    assert replies("c", "--where", "reward<1", "--where", "stars >= 1") == {toy.USUAL: 21}
    assert replies("d", "--max-repeats", 5) == {toy.GOOD: 5}
    assert {row["split"] for row in rows(tmp_path / "d.jsonl")} == {"train"}
    assert len(rows(tmp_path / "d.test.jsonl")) == 7
    for name, options, message in [
        ("a", [], "exists"),
        ("e", ["--where", "star>1"], "Did you mean `stars`"),
        ("e", ["--where", "stars"], "a sign and a number"),
        ("e", ["--where", "stars>9"], "No row is left.*filtered out"),
    ]:
        with pytest.raises(UserError, match=message):
            replies(name, *options)


def test_chats_with_no_splits_get_those_of_a_training_job(tmp_path):
    chats = write_chats(tmp_path / "all.jsonl", has_splits=False)
    said("import", chats, "--out", tmp_path / "made", *IMPORTING)
    said("export", tmp_path / "made", "--as", "chats", "--out", tmp_path / "out")
    expected = {dialogue.id: split for split, dialogue in by_split(chats)}
    assert {dialogue.id: split for split, dialogue in by_split(tmp_path / "out")} == expected
    assert len(set(expected.values())) == 3


def test_converted_candidates_are_trained_on_and_keep_their_splits(dataset, toy_job, tmp_path):
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, lines("convert", dataset))))
    job = toy_job(tmp_path / "run", methods={"tf_top": {}}, base={"epochs": 1})
    results = offrl.run(job, [f"data.path={tmp_path}/all.jsonl"])
    assert "load 3 stored candidates a turn for train" in results["seconds"]
    assert [results["setup"]["data"][split]["dialogues"] for split in ("train", "dev", "test")] == [20, 4, 6]


def test_inspect_shows_scores_duplicates_and_the_extremes(dataset):
    shown = said("inspect", dataset)
    assert "0.375 for all replies; 1.000 for each turn's best" in shown
    assert "25.0% repeat another of their turn" in shown
    best, worst = shown.split("Best by reward")[1].split("Worst by reward")
    assert f"reply: {toy.GOOD}" in best
    assert f"reply: {toy.BAD}" in worst


def test_replies_to_a_last_customer_message_are_not_given_to_an_earlier_turn(tmp_path):
    messages = [{"role": role, "content": "hi"} for role in ("user", "assistant", "user")]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages, "generations": ["Sorry."]}))
    with pytest.raises(UserError, match="ends with the customer"):
        list(offrl.read(tmp_path / "chats.jsonl"))
