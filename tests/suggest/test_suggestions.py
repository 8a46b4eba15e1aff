import gc
import json
import shutil

import numpy as np
import pytest

import offrl
from offrl.core.errors import UserError
from offrl.data.dialogue import UNGROUNDED
from offrl.data.synthetic import synthetic_dialogues
from offrl.models.decoding.branches import Branches
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Sample
from offrl.suggest.calibration import CLICK_FEATURES, Calibration
from offrl.suggest.drafting import Drafter, recurring_openings, recurring_runs
from offrl.suggest.request import Chat
from offrl.suggest.selecting import covering
from tests.cli.test_cli import lines
from tests.support import tiny

CHATS = [dialogue.messages[:turn] for dialogue in synthetic_dialogues(5, seed=9) for turn in dialogue.agent_turns]
BROKEN = [
    {"role": "assistant", "content": "Hi, how can I help you today?"},
    {"role": "user", "content": "My lamp arrived broken."},
]


def plain(messages):
    return [message.as_dict() for message in messages]


def texts(suggestions):
    return [each["text"] for each in suggestions]


@pytest.fixture(scope="module")
def folder(support_run):
    return support_run / "models/tf"


@pytest.fixture(scope="module")
def model(folder):
    return offrl.load(folder)


def greedy_replies(path):
    decoder = TreeDecoder(path, CPU)
    prompts = [Prompt("", decoder.renderer.prompt(decoder.renderer.contexts(chat)[-1])) for chat in CHATS]
    return [reply for (reply,) in decoder.generate(prompts, [SamplingParams()])], decoder.renderer


def count_passes(model):
    engine, passes = model._pipeline.engine, []
    step = engine.step
    engine.step = lambda: passes.append(step())
    return passes


def test_drafts_save_most_passes_and_change_no_reply(folder):
    (replies, renderer), model = greedy_replies(folder), offrl.load(folder, facts="keep")
    passes = count_passes(model)
    assert [texts(model.suggest(plain(chat), 1)) for chat in CHATS] == [[renderer.decode(r).strip()] for r in replies]
    assert len(passes) < 0.5 * sum(map(len, replies))


@pytest.mark.parametrize("family", ["gpt2", "llama", "sliding", "qwen3.5", "alibi", "lfm2"])
def test_the_first_suggestion_is_greedy_for_any_model_and_window(tiny_model, tmp_path, family):
    path = tiny.exported(tiny_model(family, spread=0.15), tmp_path, PromptFormat(window=48, max_new_tokens=6, bins=2))
    (replies, renderer), model = greedy_replies(path), offrl.load(path, facts="keep")
    for chat, reply in zip(CHATS[:8], replies, strict=False):
        first = model.suggest(plain(chat), 2, conversation="one")[0]
        assert first == {
            "text": renderer.decode(reply).strip(),
            "confidence": None,
            "blanks": 0,
            "cut_off": reply[-1] != renderer.end,
        }


def test_the_first_suggestion_of_an_ilql_model_is_guided_by_its_critic(toy_job, toy_run, tmp_path):
    offrl.run(toy_job(tmp_path, methods={"ilql": {"epochs": 1, "lr": 1e-2, "eta": 50}}, reuse=[str(toy_run)]))
    (guided, renderer), model = (
        greedy_replies(tmp_path / "models/ilql"),
        offrl.load(tmp_path / "models/ilql", facts="keep"),
    )
    assert guided != greedy_replies(toy_run / "models/tf")[0]
    assert all(
        texts(model.suggest(plain(c), 1)) == [renderer.decode(r).strip()]
        for c, r in zip(CHATS, guided, strict=True)
        if len(r) > 1
    )


def test_a_new_turn_costs_only_its_new_tokens_and_the_cache_stays_bounded(folder):
    cold, warm, small = (offrl.load(folder, cache_mb=size) for size in (0, 64, 1))
    for index, chat in enumerate(CHATS):
        expected = cold.suggest(plain(chat))
        assert warm.suggest(plain(chat), conversation=str(index // 4)) == expected
        assert small.suggest(plain(chat), conversation="every chat under one name") == expected
        small.suggest(plain(chat), conversation=str(index))
    renderer = warm._pipeline.renderer
    assert warm._pipeline.cache.read == sum(len(renderer.prompt(renderer.contexts(chat)[-1])) for chat in CHATS[3::4])
    assert (cold._pipeline.cache.reused, 0 < small._pipeline.cache.bytes <= 1 << 20) == (0, True)


def test_a_request_frees_its_keys_and_values_without_the_garbage_collector(model):
    def trees():
        return sum(type(each) is Branches for each in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = trees()
        for options in ({"k": 1}, {"k": 3}, {"k": 8}, {"typed": "I"}, {"macros": ["Sorry.", "Hello."]}):
            model.suggest(BROKEN, **options)
        model.complete(BROKEN, "I")
        assert trees() == before
    finally:
        gc.enable()


def test_suggestions_differ_and_the_first_does_not_depend_on_how_many(model):
    for chat in CHATS:
        three = model.suggest(plain(chat))
        assert (len(set(texts(three))), three[:1]) == (3, model.suggest(plain(chat), 1))
        assert all(0 <= each["confidence"] <= 1 for each in three)


def test_three_suggestions_take_about_one_pass_more_than_one(folder):
    model, counts = offrl.load(folder), []
    passes = count_passes(model)
    for k in (1, 3, 4):
        passes.clear()
        for chat in CHATS:
            model.suggest(plain(chat), k)
        counts.append(len(passes) / len(CHATS))
    assert counts[1] < counts[0] + 2 < counts[2]


def test_a_list_covers_different_replies_rather_than_near_duplicates():
    replies = ["What is your order number?", "What is your order number please?", "One moment.", "Goodbye"]
    assert covering(replies, [0.4, 0.39, 0.1, 0.05], 3) == [0, 2, 3]
    assert covering(replies, [0.4, 0.39, 0.1, 0.05], 2, first=3) == [3, 0]


def test_confidences_match_click_rates_on_unseen_replies():
    random = np.random.default_rng(0)
    table = random.normal(size=(8000, len(CLICK_FEATURES))) * np.arange(1, len(CLICK_FEATURES) + 1) + 3
    clicks = random.random(8000) < 1 / (1 + np.exp(4 - table[:, 0] - 0.2 * table[:, 1]))
    replies = [dict(zip(CLICK_FEATURES, row, strict=True)) for row in table]
    chances = np.array(list(map(Calibration.fit(replies[:4000], clicks[:4000].tolist()).chance, replies[4000:])))
    for band in np.array_split(chances.argsort(), 4):
        assert chances[band].mean() == pytest.approx(clicks[4000:][band].mean(), abs=0.04)
    assert Calibration.fit(replies[:9], [False] * 9).chance(replies[0]) == pytest.approx(0.05)


def test_nothing_is_shown_below_the_chosen_level(model, folder, toy_run):
    level = float(np.median([model.suggest(plain(chat), 1)[0]["confidence"] for chat in CHATS])) + 0.011
    found = [offrl.load(folder, min_confidence=min(1, level)).suggest(plain(chat)) for chat in CHATS[:4]]
    assert [] in found
    assert all(each["confidence"] >= level - 0.005 for suggestions in found for each in suggestions)
    with pytest.raises(UserError, match="has no confidences"):
        offrl.load(toy_run / "models/dt", min_confidence=0.5)


@pytest.mark.parametrize("typed", ["C", "Could you gi", "Can you give me your ", "What is your order nu"])
def test_typed_text_is_completed_even_from_the_middle_of_a_word(model, typed):
    found = texts(model.suggest(BROKEN, typed=typed))
    assert found[0].endswith(" your order number?")
    assert "  " not in found[0]
    assert all(text.startswith(typed) for text in found)


@pytest.mark.parametrize("typed", ["Grüße, 你好", "zq😀", " ", "<_rep_end_>", "a\nb 12"])
def test_any_typed_text_stays_as_it_was_typed(model, typed):
    found = texts(model.suggest(BROKEN, typed=typed))
    assert found
    assert all(text.startswith(typed) for text in found)


def test_invented_facts_are_blanked_or_withheld_and_blocked_phrases_never_shown(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "model")
    bank = json.loads((path / "suggestions/bank.json").read_text())
    bank["replies"] = {f"Use code {n}X7 today": count for n, count in enumerate(bank["replies"].values())}
    (path / "suggestions/bank.json").write_text(json.dumps(bank))
    guard = json.loads((path / "guard/guard.json").read_text())
    (path / "guard/guard.json").write_text(json.dumps(guard | {"common": [*guard["common"], "use", "code", "today"]}))
    (path / "checksums.json").unlink()

    def shown(**options):
        return {each["text"]: each["blanks"] for each in offrl.load(path, **options).suggest(BROKEN, 32)}

    assert shown()["Use code ____ today"] == 1
    assert not [text for text in shown() if "X7" in text]
    assert not any(shown(facts="withhold").values())
    assert [text for text in shown(allow=[f"code {n}X7" for n in range(99)]) if "X7" in text]
    opening = " ".join(offrl.load(folder).suggest(BROKEN, 1)[0]["text"].split()[:2])
    (found,) = texts(offrl.load(folder, block=[opening.upper()]).suggest(BROKEN, 1))
    assert opening not in found


def test_approved_mode_shows_only_the_list_and_finds_its_likeliest(folder, support_run, tmp_path):
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(d.as_dict()) for d in synthetic_dialogues(140)))
    from typer.testing import CliRunner

    from offrl.cli.app import app

    drafted = CliRunner().invoke(app, ["draft", "approved", str(tmp_path / "chats.jsonl")]).stdout.splitlines()
    approved = [*drafted, "Call 555 0100."]
    assert (len(drafted) > 12, "One moment." in drafted) == (True, True)
    (tmp_path / "list.txt").write_text("\ufeff" + "\r\n\r\n".join(f" {text}" for text in approved))
    (tmp_path / "chat.json").write_text(json.dumps({"messages": BROKEN}))
    (line,) = lines("suggest", folder, tmp_path / "chat.json", "--approved", tmp_path / "list.txt")
    assert set(texts(line["suggestions"])) <= set(approved)
    assert "order number" in line["suggestions"][0]["text"]
    model, decoder = offrl.load(folder, approved=approved, precision="fp32"), TreeDecoder(folder, CPU)
    assert texts(model.suggest(BROKEN, typed="call 5")) == ["Call 555 0100."]
    prompt = decoder.renderer.prompt(decoder.renderer.contexts(CHATS[2])[-1])
    scores = map(sum, decoder.logprobs([Sample(prompt, decoder.renderer.reply(text)) for text in approved]))
    expected = dict(sorted(zip(approved, scores, strict=True), key=lambda pair: -pair[1])[:6])
    (pool,) = model._pipeline.finish([model._pipeline.pool(Chat(CHATS[2], UNGROUNDED, ""), 3, "", approved)])
    assert {c.text: c.measures["logprob"] for c in pool if c.text in expected} == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"approved": []}, "approved"),
        ({"block": "none.txt"}, "cannot read"),
        ({"allow": "a.csv"}, "plain text"),
        ({"fact": 1}, "`facts`"),
    ],
)
def test_a_bad_option_is_named(folder, options, message):
    with pytest.raises(UserError, match=message):
        offrl.load(folder, **options)


def test_the_report_gives_coverage_and_what_a_team_would_save(support_run):
    results = json.loads((support_run / "results.json").read_text())
    shown, use = results["suggestions"]["tf"], results["usefulness"]
    assert shown["split"] == "test"
    assert shown["best_of"]["1"] == pytest.approx(results["methods"]["tf"]["bertclick"])
    assert shown["over_beams"]["mean"] == pytest.approx(
        shown["best_of"]["3"]["mean"] - results["methods"]["tf"]["bertclick@3"]["mean"]
    )
    assert shown["coverage"][0]["clicks"]["mean"] == pytest.approx(shown["best_of"]["1"]["mean"])
    share, rates = use["boilerplate_share"], use["methods"]["tf"]
    mixed = share * rates["boilerplate"]["mean"] + (1 - share) * rates["substantive"]["mean"]
    assert mixed == pytest.approx(shown["best_of"]["1"]["mean"])
    assert 0 < rates["keystrokes_saved"]["mean"] < use["keystrokes"]
    assert "Keystrokes saved" in (support_run / "report.html").read_text()


def test_drafts_keep_only_what_recurs_and_prefer_the_models_own_replies():
    written = [[(1, 2, 3), (7,)], [(1, 2, 4), (7,), (7,)], [(1, 2, 3)]]
    assert recurring_openings(written) == [(1, 2), (), (1, 2), (), (), (1, 2)]
    drafter = Drafter(recurring_runs(written, [[(1, 5, 6)]] * 9))
    assert drafter.drafts((), {}, 0.01, 9, 0) == [(1,), (1, 2)]
    assert drafter.drafts((1, 5), {}, 0.01, 9, 0) == [(1, 5, 6)]


def test_wrong_guesses_change_no_reply(folder):
    (replies, renderer), model = greedy_replies(folder), offrl.load(folder, facts="keep")
    drafter = model._pipeline.index.drafter
    drafter.tokens = drafter.tokens[::3]
    assert [texts(model.suggest(plain(chat), 1)) for chat in CHATS] == [[renderer.decode(r).strip()] for r in replies]


def test_passes_come_in_few_sizes(folder):
    """A kernel is compiled and kept for each size."""
    model, sizes = offrl.load(folder), set()
    embeddings = model._pipeline.engine._decoder.policy.lm.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].numel()))
    for words in range(40):
        model.suggest([{"role": "user", "content": f"{words} " + "a " * words}], 1)
    assert len(sizes) > 5
    assert all(size < 4 or size % (2 if size < 32 else 8) == 0 for size in sizes)


def test_any_model_can_be_the_ranker(folder, toy_run):
    ranked = offrl.load(folder, ranker=toy_run / "models/dt").suggest(BROKEN, 3)
    assert ranked and all(each["confidence"] is None for each in ranked)
    with pytest.raises(offrl.UserError, match="gives no confidences"):
        offrl.load(folder, ranker=toy_run / "models/dt", min_confidence=0.1)
