"""Each method learns the toy task's best reply, and the worst when the reward is reversed."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import offrl
from tests.support import toy

METHODS = {
    "tf_top": {"lr": 2e-3},
    "dt": {"lr": 3e-3, "epochs": 4},
    "dt_bins": {"kind": "dt", "lr": 3e-3, "epochs": 4, "bins": 3, "edges": "quantile", "mark_history": True},
    "ilql": {"lr": 2e-3, "epochs": 6, "polyak": 0.2, "eta": 4, "alpha": 0.005, "validate_every": 6},
    "dpo": {"lr": 3e-4, "epochs": 1},
    "mrt": {"lr": 1e-3},
    "quark": {"lr": 3e-3, "rounds": 3},
    "quark_original": {
        "kind": "quark",
        "lr": 3e-3,
        "rounds": 3,
        "collect": {"search": "sample", "count": 2},
        "edges": "quantile",
        "bins": 5,
        "gold": False,
        "kl": 0.05,
        "entropy": 0.06,
    },
    "ppo": {"lr": 3e-4, "rounds": 5, "dialogues": 32, "samples": 2, "batch": 16, "kl": 0.02, "kl_target": 6},
    "grpo": {"lr": 3e-4, "rounds": 5, "dialogues": 16},
}


def replies(out, label):
    model = offrl.load(out / "models" / label)
    return {model.suggest([{"role": "user", "content": question}], k=1)[0]["text"] for question in toy.QUESTIONS}


@pytest.fixture(scope="module", params=["helpful", pytest.param("rude", marks=pytest.mark.long)])
def trained(request, toy_job, toy_run, tmp_path_factory):
    out = tmp_path_factory.mktemp(request.param)
    job = toy_job(out, methods=METHODS | {"control": {"lr": 1e-5}}, reuse=[str(toy_run)])
    overrides = [f"reward.kind=tests.support.toy:{request.param}", "evaluate.rankers=[tf, dt, ilql]"]
    return out, offrl.run(job, overrides), {"helpful": toy.GOOD, "rude": toy.BAD}[request.param]


def test_teacher_forcing_gives_the_usual_reply_and_stops(trained):
    out, results, _ = trained
    assert replies(out, "tf") == {toy.USUAL}
    assert results["methods"]["tf"]["reward"]["mean"] == 0.5
    assert results["methods"]["tf"]["reward@4"]["mean"] == 1


@pytest.mark.parametrize("label", METHODS)
def test_a_method_moves_to_the_rewarded_reply(trained, label):
    out, results, best = trained
    assert replies(out, label) == {best}
    assert results["differences"][label]["reward"]["low"] > 0
    assert label in results["verdict"]["beat_tf"]


def test_the_control_learns_the_agents_replies_and_no_reward(trained):
    out, results, _ = trained
    assert replies(out, "control") == {toy.USUAL}
    assert results["pairs"]["dt"]["control"]["low"] > 0


def test_rankers_pick_among_the_same_candidates(trained):
    means = {label: entry["reward"]["mean"] for label, entry in trained[1]["rankers"].items()}
    assert means == {"tf": 0.5, "dt": 1, "ilql": 1, "random": 0.5, "oracle": 1}


def test_ilql_without_guidance_is_exactly_the_base_model(trained, tmp_path):
    import shutil

    folder = shutil.copytree(trained[0] / "models" / "ilql", tmp_path / "ilql")
    card = json.loads((folder / "offrl.json").read_text())
    card["guide"]["eta"] = 0
    (folder / "offrl.json").write_text(json.dumps(card))
    messages = [{"role": "user", "content": "hello?"}]
    assert offrl.load(folder).suggest(messages, 5) == offrl.load(trained[0] / "models" / "tf").suggest(messages, 5)


def test_a_model_folder_gives_the_same_reply_in_stock_transformers(trained):
    out, _, best = trained
    model, tokenizer = (kind.from_pretrained(out / "models" / "dt") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert model.config.vocab_size == len(tokenizer) == len(model.get_input_embeddings().weight)
    prompt = tokenizer("<_soc_><_cus_start_>parcel late<_cus_end_><_reward_one_><_rep_start_>", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt)[0, prompt.input_ids.shape[1] :]) == f"{best}<_rep_end_>"


def test_online_methods_log_their_health(trained):
    history = trained[1]["training"]
    assert {"reward", "reply_kl", "clip_fraction", "explained_variance", "kl_weight"} <= history["ppo"][0].keys()
    assert history["ppo"][-1]["reward"] > history["ppo"][0]["reward"]
    assert history["ppo"][-1]["kl_weight"] != history["ppo"][0]["kl_weight"]
    assert "tied_groups" in history["grpo"][0]
    assert all(point["sync_gap"] < 1e-4 for label in ("quark", "ppo", "grpo") for point in history[label])
    assert (trained[0] / "figures" / "learning.svg").exists()
