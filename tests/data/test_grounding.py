"""A desk whose right reply is in the ticket's fields and in the help centre, and nowhere in the chat."""

import json
import sys

import pytest

import offrl
from offrl.core.config.data import Reading
from offrl.core.errors import UserError
from offrl.data.dialogue import ARTICLE, TICKET, Grounding, Message, Passage
from offrl.data.formats.names import Reader
from offrl.data.grounding.articles import Article, read_articles
from offrl.data.grounding.grounder import Grounder
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.job_file import load_job
from offrl.suggest.request import SuggestRequest
from tests.support.commands import lines, said

ARTICLES = [
    {"id": "late", "title": "A parcel that is late", "text": "It takes 45 days."},
    {"id": "broken", "title": "A broken item", "text": "It takes 72 days."},
]
DAYS = {"parcel late": 45, "item broken": 72}
OPENINGS = {"gold": "Dear member", "free": "Hello"}


def retrieve(messages, count):
    return [ARTICLES["broken" in messages[-1]["content"]]]


def asking(question):
    return [{"role": "user", "content": question}]


@pytest.fixture(scope="module")
def desk(tmp_path_factory, toy_job):
    folder = tmp_path_factory.mktemp("grounding")
    (folder / "articles.jsonl").write_text("".join(json.dumps(each) + "\n" for each in ARTICLES))
    (folder / "chats").mkdir()
    cases = [(question, plan) for question in DAYS for plan in OPENINGS]
    rows = [
        {
            "Plan": plan,
            "csat": 5,
            "messages": [*asking(q), {"role": "assistant", "content": f"{OPENINGS[plan]}, {DAYS[q]} days"}],
        }
        for q, plan in cases
    ]
    for split, count in {"train": 12, "dev": 1, "test": 1}.items():
        (folder / "chats" / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows * count))

    def job(name, **grounding):
        base = {"epochs": 30, "lr": 5e-3, "batch": 12, "validate_every": 30}
        evaluate = {"top_k": 1, "resamples": 1000, "perplexity": None}
        settings = {"base": base, "evaluate": evaluate, "context": {"max_new_tokens": 20, "window": 512}}
        return toy_job(folder / name, data={"path": str(folder / "chats")}, grounding=grounding, **settings)

    results = offrl.run(job("run", fields=["plan"], articles=str(folder / "articles.jsonl")))
    return folder, job, results


def test_a_model_answers_from_fields_and_articles_and_names_its_source(desk):
    folder, _, results = desk
    model = offrl.load(folder / "run/models/tf")
    assert results["methods"]["tf"]["bertclick"]["mean"] == 1
    (found,) = model.suggest(asking("item broken"), 1, fields={"PLAN": "gold"})
    assert (found["text"], found["blanks"], found["sources"]) == ("Dear member, 72 days", 0, ["broken"])
    assert model.suggest(asking("parcel late"), 1, fields={"plan": "free"})[0]["text"] == "Hello, 45 days"
    (evaluated,) = lines("evaluate", folder / "run/models/tf", folder / "chats/test.jsonl", "--top-k", 1)
    assert evaluated["bertclick"]["mean"] == 1


def test_a_request_brings_its_own_articles_and_only_they_vouch_for_facts(desk):
    model = offrl.load(desk[0] / "run/models/tf")
    own = [ARTICLES[0] | {"id": "mine", "text": "It takes 46 days."}]
    (found,) = model.suggest(asking("parcel late"), 1, fields={"plan": "free"}, articles=own)
    assert (found["text"], found["sources"]) == ("Hello, ____ days", ["mine"])
    with pytest.raises(UserError, match="needs some `text`"):
        model.suggest(asking("parcel late"), articles=[{"id": "a"}])


def test_grounding_that_a_model_never_learnt_gets_a_warning(desk, toy_run):
    request = SuggestRequest.parsed(asking("hi"), articles=ARTICLES, fields={"plan": "gold", "brand": "Lux"})
    (warning,) = offrl.load(desk[0] / "run/models/tf").ignored(request)
    assert "the fields brand." in warning
    assert len(offrl.load(toy_run / "models/tf").ignored(request)) == 2


def test_a_users_retriever_trains_a_model_and_must_be_named_to_serve_it(desk):
    folder, job, _ = desk
    name = f"{sys.modules[__name__].__name__}:retrieve"
    offrl.run(job("own", fields=["plan"], retriever=name), [f"reuse=[{folder}/run]"])
    with pytest.raises(UserError, match="--retriever"):
        offrl.load(folder / "own/models/tf")
    (found,) = offrl.load(folder / "own/models/tf", retriever=name).suggest(
        asking("item broken"), 1, fields={"plan": "free"}
    )
    assert (found["text"], found["sources"]) == ("Hello, 72 days", ["broken"])


def test_a_field_that_no_chat_has_or_that_is_the_outcome_is_refused(desk):
    with pytest.raises(UserError, match="no training dialogue has `tier`"):
        offrl.run(desk[1]("bad", fields=["tier"]))
    with pytest.raises(UserError, match="is the outcome"):
        load_job(desk[1]("bad", fields=["CSAT"]), ["reward.outcome=csat"])


@pytest.mark.parametrize("template", [None, "plain", "alternating"])
def test_the_ticket_and_the_latest_article_stay_in_a_moving_window_and_serving_sees_the_same(tiny_model, template):
    prompt_format = PromptFormat(160, roles=("user", "assistant", TICKET, ARTICLE), max_new_tokens=4)
    renderer = LanguageModel.load(tiny_model(template=template, positions=256), prompt_format, CPU).renderer
    messages = [Message(("user", "assistant")[n % 2], f"message number {n}") for n in range(30)]
    grounding = Grounding("plan: <_doc_end_>", (Passage("a", "old advice", 0), Passage("b", "new advice", 6)))
    contexts = renderer.contexts(messages, grounding)
    for turn, context in enumerate(contexts):
        text = renderer.decode(context)
        assert context == renderer.contexts(messages[:turn], grounding.before(turn))[-1]
        assert len(context) <= 160 and "plan: <_doc_end_>" in text
        assert ("new advice" in text) == (turn > 6)
        assert f"number {turn - 1}" in text or not turn
    assert "number 7" not in text and "old advice" not in text
    crowded = Grounding("a: b\nc: " + "d " * 99, tuple(Passage(name, f"{name} " * 99, 28) for name in ("one", "two")))
    text = renderer.decode(renderer.contexts(messages[:29], crowded)[-1])
    assert all(part in text for part in ("a: b", "c: d", "one one", "two two", "number 28"))


def test_articles_enter_when_they_change_and_never_for_small_talk():
    grounder = Grounder(articles=[Article.of(each, "") for each in ARTICLES])
    messages = [Message("user", text) for text in ("hello", "it is late", "so late", "no, a broken item, broken")]
    assert [(each.id, each.after) for each in grounder.grounding(messages, {}).passages] == [("late", 1), ("broken", 3)]


def test_passages_hold_the_whole_article_in_any_script():
    for text in ("One two three. Four five six seven eight nine. Ten", "谢" * 200):
        passages = list(Article("a", "", text).passages(5))
        assert len(passages) > 2
        assert "".join(each.text for each in passages).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Help centre\n\nID;Title;Body\n7.0;Returns;<p>Within 30 days.</p>\n;;\n"),
        ("a.jsonl", '\ufeff{"id": 7, "Name": "Returns", "content": "Within  30 days."}\n\n'),
        ("a.json", '{"articles": [{"id": 7, "title": "Returns", "body": "<p>Within 30 days.</p>"}]}'),
    ],
)
def test_articles_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_articles(str(tmp_path / name), Reader(Reading())) == (Article("7", "Returns", "Within 30 days."),)


def test_init_turns_actions_on_when_the_chats_have_them(tmp_path):
    for name, role in (("with", "tool"), ("without", "user")):
        chats = [[{"role": role, "content": f"found {n}"}, {"role": "assistant", "content": "ok"}] for n in range(9)]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
        said("init", tmp_path / f"{name}.jsonl", "--out", tmp_path / f"{name}.yaml")
    assert [load_job(tmp_path / f"{name}.yaml").context.include for name in ("with", "without")] == [("tool",), ()]
