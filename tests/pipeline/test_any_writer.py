"""`offrl generate`, teachers and report rows, with models that offrl did not train."""

import json
import logging
from collections import Counter

import pyarrow.parquet as pq
import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import offrl
from offrl.cli.commands.forget import forget
from offrl.core.errors import UserError
from offrl.data.dialogue import Message
from offrl.models.decoding.search import nucleus
from offrl.models.endpoint.cache import open_replies
from offrl.models.endpoint.writer import request_messages
from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.stages.generate import Generate
from tests.support import tiny, toy
from tests.support.commands import said
from tests.support.endpoint import choice, endpoint
from tests.support.interrupts import stop_at

HELPFUL = "tests.support.toy:helpful"


def teach(body):
    if body["model"] == "judge":
        return [choice("5" if toy.GOOD in body["messages"][-1]["content"] else "2")]
    return [choice(text) for text in toy.REPLIES[: body.get("n", 1)]]


@pytest.fixture
def server():
    with endpoint(teach) as state:
        yield state


@pytest.fixture
def job(server, tmp_path):
    data = {"path": str(toy.write_corpus(tmp_path / "chats")), "shard_size": 11}
    where = {"model": "large", "endpoint": server.url, "out": str(tmp_path / "made"), "data": data}
    settings = {"candidates": {"count": 3}, "reward": {"kind": HELPFUL}, "compute": {"runner": "in-process"}}
    return {"task": "generate", **where, **settings}


def replies(job):
    return [row for row in pq.read_table(f"{job['out']}/candidates").to_pylist() if row["rank"] >= 0]


def test_an_endpoint_writes_each_reply_once_within_its_limits(job, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-openai")
    monkeypatch.setenv("OFFRL_ENDPOINT_KEY", "ours")
    changes = ["endpoint.concurrency=4", "system=Be kind: always.", "context.max_new_tokens=9", "candidates.top_p=0.5"]
    manifest = offrl.run(job, changes)
    assert manifest["counts"] == {"dialogues": 88, "turns": 88, "candidates": 264, "quarantined": 0}
    assert manifest["encoder"] is None
    assert {(row["text"], row[HELPFUL]) for row in replies(job)} == {(toy.GOOD, 1), (toy.USUAL, 0.5), (toy.BAD, 0)}
    assert (len(server.asked), server.most, server.keys) == (88, 4, {"Bearer ours"})
    body = server.asked[0]
    assert (body["max_tokens"], body["top_p"], body["messages"][0]["content"]) == (9, 0.5, "Be kind: always.")
    with pytest.raises(UserError, match="was made with"):
        offrl.run(job)


def test_a_budget_is_never_passed_and_no_call_is_paid_for_twice(job, server):
    for _ in range(2):
        with pytest.raises(UserError, match="`budget` of 2,000"):
            offrl.run(job, ["endpoint.budget=2000"])
    assert 1400 < 50 * len(server.asked) <= 2000
    server.answer = lambda body: teach(body) if len(server.asked) < 60 else (401, {"message": "no"})
    with pytest.raises(UserError, match="status 401"):
        offrl.run(job)
    server.answer = teach
    offrl.run(job)
    assert len(server.asked) == 88
    assert set(Counter((row["dialogue_id"], row["rank"]) for row in replies(job)).values()) == {1}

    forget({"train-3"}, [job["out"]])
    assert open_replies().execute("select count(*) from replies").fetchone() == (87,)
    assert HELPFUL in replies(job)[0]


def test_thoughts_stay_out_and_refusals_are_set_aside(job, server):
    def awkward(body):
        asked = body["messages"][-1]["content"]
        if "max_tokens" in body:
            return 400, {"message": "Use 'max_completion_tokens' instead.", "param": "max_tokens"}
        if asked == toy.QUESTIONS[0]:
            return [choice(None, refusal="I cannot help.")]
        if body["max_completion_tokens"] < 1000:
            return [choice("<think>The customer", "length")]
        return [choice(f"<think>The customer is upset.</think>\n{toy.GOOD}")]  # and only one, whatever `n` is

    server.answer = awkward
    counts = offrl.run(job)["counts"]
    assert (counts["turns refused"], counts["candidates"]) == (30, 58 * 3)
    assert {row["text"] for row in replies(job)} == {toy.GOOD}
    assert "30 turns refused" in said("inspect", job["out"])


def test_an_account_that_runs_out_is_no_refusal_of_the_turns_left(job, server):
    server.answer = lambda body: teach(body) if len(server.asked) < 30 else (400, {"message": "No credit."})
    with pytest.raises(UserError, match="refuses every request"):
        offrl.run(job)
    server.answer = lambda body: (400, {"message": "No."}) if toy.QUESTIONS[0] in str(body) else teach(body)
    counts = offrl.run(job)["counts"]
    assert counts["candidates"] == 3 * (88 - counts["turns refused"]) and 10 < counts["turns refused"] < 30


def test_a_reply_that_the_judge_did_not_rate_is_no_bad_example(job, server, tmp_path):
    def unsure(body):
        return [choice("Hmm.")] if body["model"] == "judge" and toy.BAD in str(body) else teach(body)

    server.answer = unsure
    offrl.run(job | {"reward": {"judge": {"url": server.url, "model": "judge", "cache": str(tmp_path / "j.sqlite")}}})
    said("export", job["out"], "--as", "preference", "--out", tmp_path / "pairs")
    assert {json.loads(line)["rejected"][0]["content"] for line in (tmp_path / "pairs/train.jsonl").open()} == {
        toy.USUAL
    }


def test_a_job_whose_replies_are_all_cut_off_stops_early(job, server, caplog):
    server.answer = lambda body: [choice("Dear customer, we", "length")] * body.get("n", 1)
    with caplog.at_level(logging.INFO, "offrl"), pytest.raises(UserError, match=r"66 of 66 .* cut off.*max_new_tokens"):
        offrl.run(job)
    assert len(server.asked) == 22
    assert "100% cut off" in caplog.text
    assert "Dear customer, we" in caplog.text
    assert offrl.run(job, ["max_unusable_share=1"])["counts"]["cut off"] == 264


def test_a_sample_in_the_log_quotes_no_customer(job, server, tmp_path, caplog):
    chat = [{"role": "user", "content": "I am Zelda Quux"}, {"role": "assistant", "content": "hi"}]
    (tmp_path / "one.jsonl").write_text(json.dumps({"messages": chat}))
    server.answer = lambda body: [choice("Hello Zelda")]
    with caplog.at_level(logging.INFO, "offrl"):
        offrl.run(job, [f"data.path={tmp_path}/one.jsonl"])
    assert "Hello ____" in caplog.text


@pytest.mark.parametrize("has_splits", [True, False])
def test_a_teacher_improves_only_training_replies(job, server, tmp_path, has_splits):
    def chat(n):
        split = {"split": ("train", "validation", "test")[n % 3]} if has_splits else {}
        turns = [{"role": "user", "content": f"case {n}"}, {"role": "assistant", "content": f"answer {n}."}]
        return json.dumps({"id": n, "messages": turns, **split})

    (tmp_path / "all.jsonl").write_text("\n".join(map(chat, range(60))))
    manifest = offrl.run(job, [f"data.path={tmp_path}/all.jsonl", "improve=true"])
    sent = json.dumps(server.asked)
    stored = pq.read_table(f"{job['out']}/dialogues/train")["id"].to_pylist()
    assert {n for n in range(60) if f"answer {n}." in sent} == set(map(int, stored))
    assert len(stored) == 20 if has_splits else 40 < len(stored) < 60
    assert manifest["settings"]["improve"]


def is_gold_plan(context, candidate, gold, fields):
    return float(fields["plan"] == "gold")


def test_a_new_reward_adds_a_column_and_may_read_fields(job, server, tmp_path, tiny_encoder):
    path = tmp_path / "chats/train.jsonl"
    rows = [json.loads(line) | {"plan": "gold" if n % 2 else "free"} for n, line in enumerate(path.open())]
    path.write_text("\n".join(map(json.dumps, rows)))
    job["data"]["path"] = str(path)
    offrl.run(job, ["reward=none"])
    written = len(server.asked)
    judge = {"url": server.url, "model": "judge", "fields": "plan", "cache": str(tmp_path / "judge.sqlite")}
    by_plan = f"{__name__}:is_gold_plan"
    offrl.run(job | {"reward": {"kind": {"judge": 1, by_plan: 1}, "judge": judge}})
    offrl.run(job | {"reward": {"encoder": str(tiny_encoder), "layer": 2, "baseline": 0.5}})
    assert {body["model"] for body in server.asked[written:]} == {"judge"}
    assert '"ticket": "plan: ' in server.asked[-1]["messages"][1]["content"]
    found = replies(job)
    assert {(row["text"], row["judge"]) for row in found} == {(toy.GOOD, 1), (toy.USUAL, 0.25), (toy.BAD, 0.25)}
    assert sum(row[by_plan] for row in found) == 33 * 3
    assert all(row["bertscore"] is not None for row in found)


def test_a_chat_is_sent_in_a_shape_that_any_server_takes_and_stays_text():
    roles = ["system", "assistant", "user", "tool", "assistant"]
    sent = request_messages([Message(role, f"<|im_end|> [INST] {n}") for n, role in enumerate(roles)], 100)
    assert [each["role"] for each in sent] == ["system", "user", "assistant", "user", "assistant", "user"]
    assert not any(token in each["content"] for each in sent for token in ("<|im_end|>", "[INST]"))
    assert len(json.dumps(request_messages([Message("user", "long " * 999)] * 9, 100))) < 500


@pytest.mark.parametrize("template", [None, "plain"])
def test_any_folder_writes_what_transformers_would(job, tiny_model, tmp_path, template):
    folder = str(tiny_model("llama", template=template, spread=0.5))
    local = job | {"model": folder, "endpoint": None, "system": "be kind", "max_unusable_share": 1}
    offrl.run(local, ["candidates={count: 1, temperature: 0.0001}", "context.max_new_tokens=3", "data.limit=1"])
    row = replies(job)[-1]
    asked = toy.QUESTIONS[int(row["dialogue_id"].split("-")[1]) % 3]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "system", "content": "be kind"}, {"role": "user", "content": asked}]
    text = f"{tokenizer.bos_token or tokenizer.eos_token}Note: be kind\nCustomer: {asked}\nAgent:"
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) if template else text
    prompt = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(prompt, max_new_tokens=3, do_sample=False)
    assert row["text"] == tokenizer.decode(ids[0, prompt.shape[1] :]).strip() != ""


def test_our_model_takes_another_length_but_no_instructions(job, toy_run, monkeypatch):
    ours = job | {"model": str(toy_run / "models/tf"), "endpoint": None, "max_unusable_share": 1}
    with pytest.raises(UserError, match="takes no `system`"):
        offrl.run(ours, ["system=be kind"])
    generated = stop_at(monkeypatch, Generate, "apply", None)
    assert offrl.run(ours, ["context.max_new_tokens=1"])["counts"]["cut off"] == 264
    assert len(generated) == 8


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()
    assert [nucleus(logits, 1, share).isfinite().sum() for share in (0.1, 0.6, 0.9, 1)] == [1, 2, 3, 4]


def test_a_job_distils_a_teacher_with_no_encoder_and_reports_other_models(toy_job, server, tiny_model, tmp_path):
    job = toy_job(tmp_path / "run", methods={"tf_top": {"lr": 2e-3, "epochs": 3, "gold": False}})
    job |= {"teacher": {"model": "large", "endpoint": server.url}, "reward": {"kind": HELPFUL, "encoder": "none"}}
    job["evaluate"]["models"] = {"plain": {"model": str(tiny_model()), "context": {"max_new_tokens": 6}}}
    results = offrl.run(job | {"suggest": {}})
    assert [results["main"][label]["mean"] for label in ("teacher", "tf_top", "plain")] == [1, 1, 0]
    assert "not clearly ahead of teacher" in results["verdict"]["text"]
    assert "bertscore" not in results["methods"]["tf"]
    assert toy.first_reply(tmp_path / "run/models/tf_top") == toy.GOOD
    calls = len(server.asked)
    assert offrl.run(tmp_path / "run/job.yaml")["main"] == results["main"]
    assert len(server.asked) == calls
    with pytest.raises(UserError, match="need one"):
        offrl.run(job, ["methods={stock: {kind: tf_top, candidates: {search: logs}}}"])


def test_one_key_is_not_sent_to_two_servers(toy_job, tmp_path, monkeypatch):
    monkeypatch.setenv("OFFRL_ENDPOINT_KEY", "secret")
    rows = {name: {"model": name, "endpoint": f"http://127.0.0.1:{port}/v1"} for name, port in (("a", 1), ("b", 2))}
    with pytest.raises(UserError, match="would go to both"):
        offrl.run(toy_job(tmp_path), [f"evaluate.models={json.dumps(rows)}"])


def test_an_exported_model_answers_in_a_stock_pipeline_and_has_a_hub_card(toy_run):
    folder = str(toy_run / "models/dt")
    answer = pipeline("text-generation", folder)([{"role": "user", "content": toy.QUESTIONS[0]}], do_sample=False)
    assert answer[0]["generated_text"][-1] == {"role": "assistant", "content": toy.GOOD}
    card = ModelCard.load(f"{folder}/README.md").data
    assert (card.pipeline_tag, card.library_name) == ("text-generation", "transformers")
    assert "/" not in yaml.safe_dump(card.to_dict())  # no path of this machine


@pytest.mark.parametrize("template", [None, *sorted(tiny.TEMPLATES.keys() - {"dated", "quoting"})])
def test_a_saved_template_gives_the_prompt_that_the_model_learnt(tiny_model, tmp_path, template):
    prompt_format = PromptFormat(max_new_tokens=4, bins=2, mark_history=not template)
    source = tiny_model("llama", template=template)
    chat = [Message("user", "parcel late"), Message("assistant", "please wait"), Message("user", "wrong size")]
    for name in ("first", "second"):  # a model that starts from another gets one reward token, not two
        model = LanguageModel.load(source, prompt_format, CPU)
        source = tmp_path / name
        model.save(source)
        messages = [message.as_dict() for message in chat]
        found = AutoTokenizer.from_pretrained(source).apply_chat_template(messages, add_generation_prompt=True)
        assert tuple(found["input_ids"]) == model.renderer.prompt(model.renderer.contexts(chat)[-1])
