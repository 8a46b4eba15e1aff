"""Every loss and rule against values small enough to check by hand."""

import math

import pytest
import torch
from torch import tensor

from offrl.core.errors import UserError
from offrl.evaluation.metrics.text_metrics import bleu, diversity, meteor
from offrl.models.tokens.packing import pack
from offrl.rewards.bertscore import greedy_f1
from offrl.rewards.encoders import Encoder
from offrl.rewards.rule import RewardRule
from offrl.training.methods import ilql, ppo
from offrl.training.methods.dpo import dpo_loss
from offrl.training.methods.dt import bin_of, quantile_edges
from offrl.training.methods.grpo import Grpo, GrpoMethod, group_advantages
from offrl.training.methods.mrt import expected_reward
from offrl.training.methods.on_policy import Rollout, clipped_policy_loss
from offrl.training.methods.quark import kl_and_entropy
from offrl.training.methods.tf import TfTop, TfTopMethod
from offrl.training.objective import LossInputs, Predictions, Totals

SCORES = (0.1, 0.3, 0.3, 0.3, 0.6, 0.8, 1, 1, 1)


def near(expected):
    return pytest.approx(expected, abs=1e-5)


def test_a_bin_is_the_number_of_edges_strictly_below_the_score():
    assert [bin_of(score, (0.6,)) for score in SCORES] == [0, 0, 0, 0, 0, 1, 1, 1, 1]
    assert quantile_edges(SCORES, 4) == near((0.3, 0.6, 0.8))
    assert [bin_of(score, quantile_edges(SCORES, 4)) for score in SCORES] == [0, 0, 0, 0, 1, 2, 3, 3, 3]
    assert quantile_edges((0, 1, 1, 1), 2) == (0,)
    with pytest.raises(UserError, match="same score"):
        quantile_edges((1, 1), 2)


@pytest.mark.parametrize(("quantile", "kept"), [(None, 4), (0.25, 8), (0.5, 5), (0.75, 3)])
def test_tf_top_keeps_rows_above_a_threshold_or_from_a_quantile_up(quantile, kept, monkeypatch):
    method = TfTopMethod.__new__(TfTopMethod)
    method.settings, method.rule = TfTop(quantile=quantile), RewardRule({"bertclick": 1}, 0.6)
    monkeypatch.setattr("offrl.training.methods.tf.measure_all", lambda *_: SCORES)
    method.prepare([])
    assert sum(map(method.passes, SCORES)) == kept


@pytest.mark.parametrize(
    ("mode", "regulariser", "total"),
    [("kl", 0.065196, 0.065767), ("soft_cql", 1.959145, 0.160465), ("cql", 1.562478, 0.140631)],
)
def test_ilql(mode, regulariser, total):
    q = tensor([[[0.5, 0.1, 0], [0.2, 0.6, 0.1], [0, 0.3, 0.8]], [[0.4, 0.2, 0.1], [0.1, 0.7, 0], [0.2, 0.1, 0.9]]])
    base = tensor([[0.5, 0.3, 0.2], [0.2, 0.6, 0.2], [0.1, 0.2, 0.7]]).log()
    taken, values = q.diagonal(dim1=1, dim2=2), tensor([0.4, 0.6, 0.5])
    l_q = ilql.q_loss(taken, values, torch.ones(3), tensor([False, False, True]), 0.99).mean()
    l_v = ilql.expectile_loss(tensor([0.5, 0.5, 0.7]), values, 0.7).mean()
    terms = torch.stack([ilql.regulariser(mode, head, None if mode == "cql" else base, 1) for head in q])
    l_reg = (terms - taken * (mode == "cql")).sum(0).mean()
    assert [l_q, l_v, l_reg, l_q + l_v + 0.05 * l_reg] == near([0.049841, 0.012667, regulariser, total])


def test_ppo():
    old, old_values = [-1, -0.5, -2], [0.3, 0.5, 0.4]
    rewards = ppo.token_rewards(1, old, [-1.2, -0.5, -1.5], 0.2)
    advantages = tensor(ppo.gae(rewards, old_values, 1, 0.95))
    assert rewards == near([-0.04, 0, 1.1])
    assert advantages.tolist() == near([0.69675, 0.565, 0.7])
    exact = advantages.double()
    white = ppo.whitened(advantages, Totals(3, exact.sum().item(), (exact**2).sum().item()))
    assert white.tolist() == near([0.556123, -1.154443, 0.598319])
    new = tensor(old) + tensor([1.5, 1, 0.7]).log()
    l_pi, raw = (clipped_policy_loss(new, tensor(old), each, 0.2).values.mean() for each in (white, advantages))
    l_v = ppo.value_loss(tensor([0.6, 0.5, 0.3]), tensor(old_values), advantages + tensor(old_values), 0.2).mean()
    assert [l_pi, raw, l_v, l_pi + 2.3 * l_v] == near([0.022757, -0.630367, 0.200998, 0.485052])
    assert ppo.adapted_kl_weight(0.2, 9, 6, 16, 10_000) == pytest.approx(0.200064, abs=1e-9)
    assert ppo.whitened(tensor([0.7]), Totals(1, 0.7, 0.49)).item() == near(0.7)


def test_dpo_and_grpo():
    assert dpo_loss(tensor([[1, -0.5], [0, 0]]), 0.1).tolist() == near([0.620957, 0.693147])
    assert group_advantages([1, 0, 0, 0]) == near([1.4997, -0.4999, -0.4999, -0.4999])
    assert group_advantages([1, 1]) == [0, 0]


def test_grpos_loss_adds_a_kl_term_to_the_clipped_gradient():
    """The policy gives two tokens 0.5 and 0.2, and the reference 0.25 and 0.4. So r - ln r - 1 has r = 1/2 and 2."""
    method = GrpoMethod.__new__(GrpoMethod)
    method.settings = Grpo(kl=0.1)
    policy, reference = [math.log(0.5), math.log(0.2)], [math.log(0.25), math.log(0.4)]
    rollout = Rollout((1,), (2, 3), old_logprobs=policy, ref_logprobs=reference, advantages=[2, 2])
    loss = method.loss(LossInputs(pack([[rollout]]), Predictions(tensor(policy)), Totals(2)))
    assert loss.values.tolist() == near([-2 + 0.0193147, -2 + 0.0306853])


def test_quarks_kl_and_entropy():
    found = kl_and_entropy(tensor([[0.5, 0.5]]).log(), tensor([[0.25, 0.75]]).log())
    assert found[0].tolist() == near([0.5 * math.log(2) + 0.5 * math.log(2 / 3), math.log(2)])


def test_bertscore_matches_special_tokens_without_counting_them():
    cosines = tensor([[[1, 0.2, 0.3, 0.1], [0.85, 0.8, 0.4, 0.2], [0.1, 0.2, 0.3, 1]]])
    assert greedy_f1(cosines, (tensor([[0, 1, 0]]) > 0, tensor([[0, 1, 1, 0]]) > 0)).item() == near(0.703448)


@pytest.mark.parametrize(
    ("name", "layer", "baseline"),
    [
        ("FacebookAI/roberta-large", 17, 0.83122575),
        ("roberta-base", 10, 0.814463),
        ("distilbert/distilroberta-base", 5, 0.8473319),
    ],
)
def test_known_encoders_get_their_layer_and_baseline(name, layer, baseline):
    assert Encoder.named(name) == Encoder(name, layer, baseline)


def test_text_metrics():
    assert bleu("the cat sat on mat", "the cat sat on the mat") == near(0.578930)
    assert meteor("the cat sat on mat", "the cat sat on a mat") == near(0.820339)
    assert [bleu("", "a b"), bleu("a b", "a b"), meteor("", "a b")] == [0, 0, 0]
    assert diversity(["a b", "A b", "c d e", ""]) == {"distinct_replies": 0.75, "distinct_bigrams": 0.75, "words": 1.75}


def test_mrt_weighs_rewards_by_sharpened_probabilities():
    logprobs = tensor([[0.16, 0.04, 0.0]]).log()
    assert float(expected_reward(logprobs, tensor([[1.0, 0.4, 9.0]]), 0.5)) == near(2 / 3 + 0.4 / 3)
