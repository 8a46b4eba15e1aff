import numpy as np
import pytest
import torch

import offrl
from offrl.data.dialogue import Example, Message
from offrl.evaluation.metrics.ranking import ranking_metrics
from offrl.models.cross_encoder import CrossEncoder
from offrl.models.tokens.truncation import Strategy
from offrl.training.selector.groups import Distractors
from offrl.training.selector.task import bradley_terry
from tests.support import toy
from tests.support.commands import lines
from tests.support.tiny import chat

FILLER = "ok thanks hello there"


def test_the_specified_ranking_values():
    groups = [
        ([0.9, 0.9, 0.2, 0.1], [1, 0, 0, 0]),
        ([0.8, 0.6, 0.4, 0.2], [1, 0, 1, 0]),
        ([0.7, 0.5, 0.5, 0.1], [0, 1, 0, 1]),
    ]
    found = [ranking_metrics(scores, list(map(bool, labels))) for scores, labels in groups]
    table = [[row[name] for name in ("r10_1", "p_1", "r10_2", "recall_1", "recall_2", "mrr", "map")] for row in found]
    expected = [[0, 0, 1, 0, 1, 0.5, 0.5], [1, 1, 1, 0.5, 0.5, 1, 0.833333], [0, 0, 0, 0, 0, 0.333333, 0.416667]]
    np.testing.assert_allclose(table, expected, atol=1e-5)
    assert [row["r2_1"] for row in found] == [0, 1, 0]
    assert float(bradley_terry(torch.tensor(1.5), torch.tensor(0.5))) == pytest.approx(0.313262, abs=1e-5)


@pytest.mark.parametrize("score", [0.5, float("nan")])
def test_a_constant_model_scores_nothing(score):
    found = ranking_metrics([score] * 10, [True] + [False] * 9)
    assert (found["r10_5"], found["r2_1"], found["mrr"]) == (0, 0, 0.1)
    assert np.isnan(ranking_metrics([score] * 2, [True, False])["r10_5"])


def test_negatives_come_from_other_dialogues_and_never_equal_the_positive():
    split = [Example(chat(f"q{n}", "Thanks", "bye", f"own {n}")) for n in range(6)]
    for number, example in enumerate(Distractors(split, 4, 0)(split)):
        for right, *wrong in example.by_turn().values():
            assert len({each.text for each in wrong} - {right.text, f"own {number}"}) == 4
    assert Distractors(split, 4, 0)(split) == Distractors(split, 4, 0)(split) != Distractors(split, 4, 1)(split)
    with pytest.raises(offrl.UserError, match="needs 9 wrong replies"):
        Distractors(split, 9, 0)(split)


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "longformer"])
@pytest.mark.parametrize(
    "changes", [{"kind": "hierarchical", "pool": p} for p in ("mean", "max", "attention")] + [{"kind": "strides"}]
)
def test_a_score_depends_on_the_response_and_not_on_its_neighbours(tiny_cross_encoder, family, changes):
    model, strategy = CrossEncoder(tiny_cross_encoder(family), 32).eval(), Strategy(32, **changes)
    messages = [Message("user", FILLER)] * 9
    pairs = [p for turn in (1, 9) for p in model.renderer.pairs(strategy, messages, turn, [toy.GOOD, "no"])]

    def logits(chosen):
        vectors = model.vectors([window for pair in chosen for window in pair.windows])
        return model.head(vectors, [len(pair.windows) for pair in chosen], strategy)

    assert len(pairs[0].windows) == 1 < len(pairs[2].windows)
    torch.testing.assert_close(logits(pairs), torch.cat([logits([pair]) for pair in pairs]))
    assert len(set(logits(pairs).tolist())) == 4


def tabbed(count):
    """The question comes first and sets the answer. Every other group then has a long run of small talk."""
    for number in range(count):
        question = toy.QUESTIONS[number % 3]
        context = "\t".join([question, str(number), *[FILLER] * 3 * (number % 2)])
        yield from (f"{int(asked == question)}\t{context}\t{answer}\n" for asked, answer in toy.ANSWERS.items())


@pytest.fixture(scope="module")
def selection_job(tmp_path_factory, tiny_cross_encoder):
    folder = tmp_path_factory.mktemp("groups")
    for split, count in {"train": 60, "valid": 6, "test": 36}.items():
        (folder / f"{split}.txt").write_text("".join(tabbed(count)))
    with (folder / "test.txt").open("a") as stream:
        stream.write(f"0\tlost\ta\n0\tlost\tb\n1\t \ta\n1\twrong size\tswapping it {'a ' * 40}\n0\twrong size\tb\n")
    return {
        "task": "select",
        "out": str(tmp_path_factory.mktemp("selection")),
        "data": {"path": str(folder)},
        "model": tiny_cross_encoder(),
        "length": 20,
        "negatives": {"test": 2},
        "training": {"epochs": 40, "lr": 5e-3, "batch": 6, "dropout": False, "validate_every": 40},
        "methods": {"head_only": {}, "tail_only": {"trained_as": "head_only"}, "hybrid": {"trained_as": "head_only"}},
        "evaluate": {"resamples": 1000},
        "compute": {"runner": "in-process"},
    }


@pytest.fixture(scope="module")
def selected(selection_job):
    return offrl.run(selection_job)


def test_strategies_differ_only_on_long_dialogues(selected):
    short, long = (
        {k: v["r10_1"]["mean"] for k, v in selected["lengths"][n]["methods"].items()} for n in ("short", "long")
    )
    assert short["head_only"] == short["tail_only"] == 1
    assert long["head_only"] > 0.9 > 0.6 > long["tail_only"]
    assert [selected["lengths"][name]["groups"] for name in ("short", "long")] == [18, 19]
    assert selected["differences"]["head_only"]["r10_1"]["low"] > 0
    assert "head_only" in selected["verdict"]["beat_tf"]


def test_bad_groups_are_counted_and_strategies_share_a_model(selected):
    counts = selected["counts"]
    assert counts["groups with no positive"] == counts["groups with an empty context dropped"] == 1
    assert counts["responses cut by tail_only"] == 1
    assert [title for title in selected["seconds"] if title.startswith("train")] == ["train head_only"]


def test_strategies_that_share_a_model_encode_each_window_once(selected, selection_job, tmp_path, monkeypatch):
    seen, encode = [], CrossEncoder.vectors
    monkeypatch.setattr(CrossEncoder, "vectors", lambda self, windows: seen.extend(windows) or encode(self, windows))
    shared = {"kind": "hierarchical", "trained_as": "head_only"}
    methods = {pool: shared | {"pool": pool} for pool in ("mean", "max")}
    offrl.run(selection_job | {"out": str(tmp_path), "reuse": [selection_job["out"]], "methods": methods})
    assert len(seen) == len(set(seen)) > 0


def test_a_selectors_folder_keeps_its_strategy(selected, selection_job, tmp_path):
    # `offrl evaluate` fills groups to the default size, so the job must too.
    job = selection_job | {"out": str(tmp_path), "reuse": [selection_job["out"]], "negatives": {}}
    expected = {label: entry["mrr"]["mean"] for label, entry in offrl.run(job)["methods"].items()}
    assert expected["head_only"] > expected["tail_only"]
    for label in ("head_only", "tail_only"):
        (entry,) = lines(
            "evaluate", f"{selection_job['out']}/models/{label}", f"{selection_job['data']['path']}/test.txt"
        )
        assert entry["mrr"]["mean"] == pytest.approx(expected[label])
    with pytest.raises(offrl.UserError, match="is a selector, which writes no replies"):
        offrl.load(f"{selection_job['out']}/models/hybrid")


@pytest.mark.parametrize("family", ["distilbert", "roberta", "longformer"])
def test_other_encoders_train_with_attention_over_windows(selection_job, tiny_cross_encoder, tmp_path, family):
    job = selection_job | {"out": str(tmp_path), "model": tiny_cross_encoder(family), "length": 32}
    job |= {"methods": {"hierarchical": {"pool": "attention"}}}
    results = offrl.run(job, ["training.epochs=3", "training.lr=1e-3", "training.validate_every=1", "data.limit=12"])
    losses = [epoch["loss"] for epoch in results["training"]["hierarchical"]]
    assert losses[-1] < losses[0]
    assert results["cost"]["hierarchical"]["tokens"] > 30


def test_a_length_that_the_encoder_cannot_read_is_refused(selection_job, toy_job, tmp_path):
    with pytest.raises(offrl.UserError, match="reads at most 66 tokens"):
        offrl.run(toy_job(tmp_path, selector={"model": selection_job["model"]}))
    assert not (tmp_path / "stages").exists()
    with pytest.raises(offrl.UserError, match="reads at most 66 tokens"):
        offrl.run(selection_job | {"out": str(tmp_path), "length": 512})


@pytest.mark.parametrize("bad", ["[1]", '{"utterance": "no", "label": 0}'])
def test_an_ubuntu_row_without_a_context_is_a_bad_row(tmp_path, bad):
    (tmp_path / "a.jsonl").write_text(f'{{"context": "hi __eou__", "utterance": "yes", "label": 1}}\n{bad}\n')
    with pytest.raises(offrl.UserError, match="line 2"):
        list(offrl.read(tmp_path / "a.jsonl"))
    assert len(list(offrl.read(tmp_path / "a.jsonl", bad_rows="skip"))) == 1


def test_ubuntus_tables_give_the_same_groups_as_the_tab_layout(tmp_path):
    context = "hi __eou__ __eot__ yes ? __eou__ __eot__"
    files = {
        "a.txt": '1\thi\tyes ?\t"help\n0\thi\tyes ?\tno\t\t\r\n',
        "b.csv": f'Context,Utterance,Label\n{context},"""help __eou__",1.0\n{context},no __eou__,0\n',
        "c.csv": f'Export\n\nCONTEXT;Ground Truth Utterance;Distractor_0\n{context};"""help __eou__";no __eou__\n',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        (dialogue,) = offrl.read(tmp_path / name)
        assert [(m["role"], m["content"]) for m in dialogue["messages"]] == [
            ("assistant", "hi"),
            ("user", "yes ?"),
            ("assistant", '"help'),
        ]
        assert dialogue["messages"][-1]["shown"] == [{"text": '"help', "reward": 1}, {"text": "no", "reward": 0}]


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.txt", "1\thi\tyes\n0\thi\n", "expected 0 or 1"),
        ("a.txt", "1\thi\tyes\nmaybe\thi\tno\n", "expected 0 or 1"),
        ("a.csv", "Context,Ground Truth Utterance,Distractor_0\nhi,yes\n", "the row lacks a response"),
        ("a.csv", "Context,Utterance,Label\nhi,yes,\n", "the label '' is not"),
        ("a.csv", "Context,Utterance,Label\nhi,yes,#REF!\n", "the label '#REF!' is not"),
    ],
)
def test_a_short_row_is_named(tmp_path, name, text, fault):
    (tmp_path / name).write_text(text)
    with pytest.raises(offrl.UserError, match=f"{name}, line 2: {fault}"):
        list(offrl.read(tmp_path / name))


def test_other_files_are_not_taken_for_these_layouts(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/README.txt").write_text("Exported in May.")
    (tmp_path / "train/a.csv").write_text("conversation,speaker,utterance,context,label\n1,customer,hi,web,1\n")
    (dialogue,) = offrl.read(tmp_path)
    assert [(message["role"], message["content"]) for message in dialogue["messages"]] == [("user", "hi")]


def test_the_public_samples_are_read(real_data):
    def sizes(name):
        return [len(dialogue["messages"][-1]["shown"]) for dialogue in offrl.read(real_data / "selection" / name)]

    assert sizes("ubuntu_v2_groups.csv.gz") == [10] * 1000
    assert [sum(sizes(n)) for n in ("ubuntu_v2_pairs.csv.gz", "ecommerce_test.txt.gz", "douban_train.txt.gz")] == [
        1000,
        1000,
        114,
    ]
