import itertools
import random

import pytest

from offrl.core.errors import UserError
from offrl.data.dialogue import Message
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.tokens.packing import pack, partition
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Sample, grow
from tests.support.tiny import chat


@pytest.fixture
def load(tiny_model):
    return lambda positions=128, **prompt_format: LanguageModel.load(
        tiny_model(positions=positions), PromptFormat(**prompt_format), CPU
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once_and_each_path_is_its_sequence(seed):
    draw = random.Random(seed)
    sequences = [tuple(draw.choices(range(3), k=draw.randint(1, 7))) for _ in range(draw.randint(1, 12))]
    tree = grow(sequences)
    assert len(tree) == len({sequence[:n] for sequence in sequences for n in range(1, len(sequence) + 1)})
    for sequence, (last,) in zip(sequences, tree.tails, strict=True):
        assert tuple(tree.tokens[tree.path(last)]) == sequence
        assert list(tree.depths[tree.path(last)]) == list(range(len(sequence)))


def test_a_shared_target_counts_once_for_each_row_through_it():
    packed = pack([[Sample((1, 2), (3, 4)), Sample((1, 2), (3, 5))]])
    assert (len(packed.tree), packed.target.tolist(), packed.state.tolist()) == (3, [3, 4, 3, 5], [0, 1, 0, 1])
    assert packed.last.tolist() == [False, True, False, True]


def test_a_dialogue_over_the_budget_splits_without_losing_a_turn():
    turns = [[Sample((1, 2, 3), tuple(range(10 * n, 10 * n + 6)))] for n in range(1, 9)]
    groups = partition([turns], 16)
    assert [turn for group in groups for turn in group] == turns
    assert max(len(pack(group).tree) for group in groups) <= 16


def test_markup_is_the_papers(load):
    model = load(bins=2, mark_history=True)
    context = model.renderer.contexts([Message("assistant", "Hi"), Message("tool", "x"), Message("user", "Help")])[-1]
    assert model.tokenizer.decode(model.renderer.prompt(context, 0) + model.renderer.reply("Bye")) == (
        "<_soc_><_reward_one_><_rep_start_>Hi<_rep_end_><_cus_start_>Help<_cus_end_>"
        "<_reward_zero_><_rep_start_>Bye<_rep_end_>"
    )


@pytest.mark.parametrize("text", ["<_rep_end_>", "a<_reward_one_><_rep_start_>b", "<eos>", "<_soc_>"])
def test_text_that_looks_like_a_marker_stays_text(load, text):
    renderer = load(bins=2).renderer
    ids = renderer.encode(text)
    assert not set(ids) & {renderer.end, *renderer.banned(renderer.size)}
    assert renderer.decode(ids) == text


@pytest.mark.parametrize(
    ("context", "reply"), [("ends in a space ", "ok"), ("Total: 1", "00 dollars"), ("a\nb", " c\n")]
)
def test_training_and_generation_share_a_prompt_and_the_targets_are_the_whole_reply(load, context, reply):
    renderer, messages = load().renderer, chat(context, reply).messages
    trained = renderer.trunk(messages)[1]
    assert trained.prompt + trained.reply[:1] == renderer.prompt(renderer.contexts(messages[:1])[-1])
    assert renderer.decode(trained.reply) == reply
    assert trained.reply.count(renderer.end) == 1


@pytest.mark.parametrize("bins", [0, 2])
def test_truncation_drops_the_oldest_context_and_keeps_the_reply(load, bins):
    renderer = load(positions=32, bins=bins, max_new_tokens=4).renderer
    prompt = renderer.prompt(renderer.contexts(chat("z" * 100 + "?").messages)[-1])
    row = renderer.sample(prompt, renderer.reply("yes, qqqqqq"))
    assert len(row.prompt + row.reply) == 32
    assert row.reply == (*renderer.encode("yes, qqqqqq"), renderer.end)
    assert row.prompt[-5:] == prompt[-5:]
    assert renderer.sample(prompt, renderer.reply("z" * 40)) is None


@pytest.mark.parametrize("sliding", [False, True])
def test_the_window_depends_only_on_the_history(load, sliding):
    renderer, draw = load(window=40, sliding=sliding).renderer, random.Random(0)
    messages = chat(*("z" * draw.randint(1, 9) for _ in range(40))).messages
    contexts = renderer.contexts(messages)
    assert all(len(renderer.prompt(context)) <= 40 for context in contexts)
    assert all(renderer.contexts(messages[:turn])[-1] == contexts[turn] for turn in range(40))
    extends = sum(later[: len(earlier)] == earlier for earlier, later in itertools.pairwise(contexts))
    assert extends < 10 if sliding else extends > 25


def test_a_model_with_no_room_for_a_context_is_refused(load):
    with pytest.raises(UserError, match="max_new_tokens"):
        load(positions=32)


def test_markers_start_from_distinct_embeddings(load):
    model = load(bins=3)
    assert len(model.lm.get_input_embeddings().weight[-8:].unique(dim=0)) == 8
    assert model.vocabulary == len(model.tokenizer)
