import pytest
import torch
from transformers import AutoModelForCausalLM

from offrl.data.dialogue import Example
from offrl.models.decoding.candidates import propose
from offrl.models.decoding.decoder import Decoder
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.search import SearchLimits
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import CPU, Hardware
from offrl.models.tokens.tree import Sample
from tests.support import tiny

SEARCHES = [SamplingParams(), SamplingParams("beam", 4), SamplingParams("sample", 3)]


def prompts_for(renderer):
    chats = [tiny.chat(*(f"{'my lamp ' * ((n + turn) % 3)}{n}" for turn in range(2 * n))) for n in range(1, 7)]
    contexts = [context for each in chats for context in renderer.contexts(each.messages)[::2]]
    return [Prompt(str(index), renderer.prompt(context)) for index, context in enumerate(contexts)]


@pytest.fixture
def folder(tiny_model, tmp_path):
    return lambda family="gpt2": tiny.exported(tiny_model(family, spread=0.15), tmp_path / family, end_bias=6)


@pytest.mark.parametrize("family", ["gpt2", "llama", "sliding", "qwen3.5", "alibi", "lfm2"])
@pytest.mark.parametrize("beams", [1, 4])
def test_replies_equal_those_of_transformers_generate(folder, family, beams):
    path = folder(family)
    decoder, stock = TreeDecoder(path, CPU), AutoModelForCausalLM.from_pretrained(path)
    prompts = prompts_for(decoder.renderer)[: 8 if family not in ("gpt2", "llama") else None]
    found = decoder.generate(prompts, [SamplingParams("beam", beams) if beams > 1 else SamplingParams()])
    limits = SearchLimits(decoder.renderer.end, 8, CPU.device)
    for prompt, replies in zip(prompts, found, strict=True):
        ids = torch.tensor([prompt.tokens])
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), num_beams=beams, num_return_sequences=beams)
        assert replies == limits.replies(output[:, ids.shape[1] :])
    assert len({len(reply) for replies in found for reply in replies}) > 1 or family not in ("gpt2", "llama", "sliding")


@pytest.mark.parametrize("family", ["gpt2", "qwen3.5", "alibi"])
def test_the_number_of_seats_changes_no_reply(folder, family):
    path = folder(family)
    whole = TreeDecoder(path, CPU)
    prompts = prompts_for(whole.renderer)
    expected = whole.generate(prompts, SEARCHES)
    assert TreeDecoder(path, CPU, cache_bytes=1).generate(prompts, SEARCHES) == expected
    assert TreeDecoder(path, CPU, cache_bytes=400_000).generate(prompts, SEARCHES) == expected  # a few seats


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bf16_mostly_agrees_with_fp32_on_the_first_token(folder, family):
    exact, rough = (TreeDecoder(folder(family), Hardware(CPU.device, t)) for t in (torch.float32, torch.bfloat16))
    prompts = prompts_for(exact.renderer)
    pairs = zip(exact.generate(prompts, SEARCHES[:1]), rough.generate(prompts, SEARCHES), strict=True)
    assert sum(one[0][0] == other[0][0] for one, other in pairs) >= 0.8 * len(prompts)


def test_samples_follow_the_models_distribution_at_the_temperature(folder):
    decoder = TreeDecoder(folder(), CPU)
    prompt = prompts_for(decoder.renderer)[3]
    logits = AutoModelForCausalLM.from_pretrained(folder())(torch.tensor([prompt.tokens])).logits[0, -1].detach()
    logits[decoder.renderer.banned(len(logits))] = -torch.inf
    firsts = torch.tensor([reply[0] for reply in decoder.generate([prompt], [SamplingParams("sample", 2000, 0.5)])[0]])
    assert (firsts.bincount(minlength=len(logits)) / 2000 - (logits / 0.5).softmax(0)).abs().max() < 0.03


def test_samples_hold_no_marker_and_no_id_that_the_tokenizer_lacks(tiny_model, tmp_path):
    decoder = TreeDecoder(tiny.exported(tiny_model(spare_rows=200), tmp_path), CPU)
    renderer = decoder.renderer
    replies = decoder.generate(prompts_for(renderer)[:1], [SamplingParams("sample", 200)])[0]
    assert max(map(max, replies)) < renderer.size
    assert not {token for reply in replies for token in reply[:-1]} & {renderer.end, *renderer.banned(renderer.size)}


def test_samples_differ_across_ids_and_seeds_and_repeat_for_the_same_pair(tiny_model, tmp_path):
    path = tiny.exported(tiny_model(), tmp_path)
    one, other = TreeDecoder(path, CPU), TreeDecoder(path, CPU)
    a, b = (Prompt(name, prompts_for(one.renderer)[1].tokens) for name in "ab")
    first = one.generate([a, b], [SamplingParams("sample", 3, seed=0)])
    assert first[0] != first[1]
    assert other.generate([b], [SamplingParams("sample", 3, seed=0)]) == first[1:]
    assert other.generate([b], [SamplingParams("sample", 3, seed=1)]) != first[1:]


def test_contexts_up_to_twice_the_models_length_all_get_candidates(folder):
    examples = [Example(tiny.chat("z" * length, "ok")) for length in (1, 124, 128, 256)]
    proposed = propose(TreeDecoder(folder(), CPU), examples, [SamplingParams("beam", 3)])
    assert [[candidate.rank for candidate in example.candidates] for example in proposed] == [[-1, 0, 1, 2]] * 4


def test_logprobs_equal_stock_transformers(folder):
    row = Sample((5, 6, 7), (8, 9))
    logits = AutoModelForCausalLM.from_pretrained(folder())(torch.tensor([row.inputs])).logits[0, -2:]
    expected = logits.log_softmax(1)[[0, 1], row.reply].tolist()
    assert TreeDecoder(folder(), CPU).logprobs([row])[0] == pytest.approx(expected, abs=1e-4)


def test_halved_weights_give_nearly_the_same_logits_whatever_shares_their_pass(toy_run):
    exact, halved = (Decoder.load(toy_run / "models/tf", CPU, halved=each) for each in (False, True))
    states = torch.randn(9, 1, exact.policy.hidden_size, generator=torch.Generator().manual_seed(0))
    with torch.inference_mode():
        torch.testing.assert_close(halved.logits(states), exact.logits(states), atol=5e-3, rtol=0)
        torch.testing.assert_close(halved.logits(states[:1]), halved.logits(states)[:1], atol=1e-5, rtol=0)
