"""Whether `offrl replay` tells the truth, with a simulated agent whose click rate is known.

python -m benchmarks.replay ABCD_FOLDER --out FOLDER

A small model is trained and served with --explore. The agent works through other chats over HTTP, reads each list from
the top, and takes a reply with a chance that grows with its likeness to what the real agent wrote. Many logs are then
redrawn from that run's pools.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean

import httpx
import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import offrl
from offrl.data.text.words import likeness
from offrl.evaluation.online.replay import compare_lists, read_draws
from offrl.suggest.exploring import draw_list
from offrl.suggest.request import SuggestRequest

LEARNT = 300
WORKED = 300
"""Dialogues that the live model learns from, and those that the agent then works through."""
GAP = 0.03
LOGS = {2000: 200, 4000: 40, 16_000: 20, 32_000: 10}
"""How many are redrawn, by their number of turns."""
WORSE_TURNS = 4000
SHOWN = 3


def appeal(reply, gold):
    return min(1.0, 1.3 * likeness(reply, gold)) ** 2


def click_rate(replies, gold):
    return 1 - float(np.prod([1 - appeal(reply, gold) for reply in replies]))


def untrained_model(chats, path):
    """Small, since only its lists matter here."""
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator((m["content"] for chat in chats for m in chat["messages"]), 2000, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<eos>")
    tokenizer.save_pretrained(path)
    torch.manual_seed(0)
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 320, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes)).save_pretrained(path)


def job_of(out, model, **changes):
    return {
        "out": str(out),
        "model": str(model),
        "context": {"window": 256, "max_new_tokens": 24},
        "reward": {"encoder": "FacebookAI/roberta-base", "threshold": 0.5},
        "evaluate": {"top_k": 1, "perplexity": None},
        "suggest": {"calibrate": 1},
        "compute": {"runner": "in-process"},
        **changes,
    }


def turns_of(chat):
    """Each agent turn's earlier messages, and what the real agent wrote."""
    messages = [message for message in chat["messages"] if message["role"] != "tool"]
    return [(messages[:index], m["content"]) for index, m in enumerate(messages) if m["role"] == "assistant"]


def work(url, chat):
    draw = random.Random(chat["id"])
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
        for messages, gold in turns_of(chat):
            turn = {"conversation": chat["id"], "messages": messages}
            shown = [each["text"] for each in client.post("/suggest", json=turn).json()["suggestions"]]
            used = next((place for place, text in enumerate(shown) if draw.random() < appeal(text, gold)), None)
            outcome = {"shown": shown, "used": used, "sent": gold if used is None else shown[used]}
            client.post("/feedback", json=turn | outcome).raise_for_status()


def serve_and_work(model, log, chats):
    command = [sys.executable, "-m", "offrl", "serve", str(model), "--explore", "--log", str(log), "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(8) as pool:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            list(pool.map(work, [url] * len(chats), chats))
        finally:
            server.terminate()


def shifted(draws, golds, gap):
    """A model that, on a share of turns, knows the pool's best replies or its worst, so as to differ by `gap`."""
    lists = [list(draw.pool[:SHOWN]) for draw in draws]
    reached = 0.0
    for index in random.Random(0).sample(range(len(draws)), len(draws)):
        if abs(reached) >= abs(gap) * len(draws):
            break
        gold = golds[index]
        changed = sorted(draws[index].pool, key=lambda text, gold=gold: -np.sign(gap) * appeal(text, gold))[:SHOWN]
        reached += click_rate(changed, gold) - click_rate(lists[index], gold)
        lists[index] = changed
    return lists


def redrawn(draws, golds, turns, generator):
    """A log of other conversations from the same desk: the places of its turns, and their draws."""
    conversations = {}
    for index, draw in enumerate(draws):
        conversations.setdefault(draw.conversation, []).append(index)
    groups = list(conversations.values())
    places = []
    log = []
    while len(log) < turns:
        name = str(len(log))
        for index in groups[generator.integers(len(groups))]:
            draw = draws[index]
            shown = draw_list(draw.weights, SHOWN, generator)
            suits = [generator.random() < appeal(draw.pool[each], golds[index]) for each in shown]
            log.append(replace(draw, conversation=name, shown=shown, used=suits.index(True) if any(suits) else None))
            places.append(index)
    return places, log


def trial(draws, golds, lists, turns, logs):
    truth = fmean(map(click_rate, lists, golds))
    gap = truth - fmean(click_rate(draw.pool[:SHOWN], gold) for draw, gold in zip(draws, golds, strict=True))
    counts = Counter()
    for seed in range(logs):
        places, log = redrawn(draws, golds, turns, np.random.default_rng([turns, seed]))
        found = compare_lists(log, [lists[index] for index in places], 1000)
        counts[str(found["verdict"])] += 1
        counts["rate covered"] += found["model"]["low"] <= truth <= found["model"]["high"]
        counts["difference covered"] += found["difference"]["low"] <= gap <= found["difference"]["high"]
    return {"true rate": truth, "true difference": gap, "turns": turns, "logs": logs, **counts}


def true_rates(model, chats):
    """For each chat: the sum of its turns' click rates, and their number."""
    turns = [(chat["id"], *turn) for chat in chats for turn in turns_of(chat)]
    lists = offrl.load(model).suggest_all([SuggestRequest.parsed(m, conversation=name) for name, m, _ in turns])
    sums = Counter()
    for (name, _, gold), found in zip(turns, lists, strict=True):
        sums[name] += click_rate([each["text"] for each in found], gold)
    return np.array([[sums[chat["id"]], len(turns_of(chat))] for chat in chats])


def retraining(out, live, log, unseen):
    settings = {"epochs": 2, "lr": 1e-3, "batch": 32}
    job = job_of(out, live, base=settings, candidates={"count": 0}, methods={"dt": settings})
    offrl.run(job, [f"data.path={log}", "data.dev_share=0.04", "data.test_share=0.04"])
    before = true_rates(live, unseen)
    picks = np.random.default_rng(0).integers(len(unseen), size=(4000, len(unseen)))
    found = {"live": before[:, 0].sum() / before[:, 1].sum()}
    for label in ("tf", "dt"):
        gains = true_rates(out / "models" / label, unseen)[:, 0] - before[:, 0]
        interval = np.quantile(gains[picks].sum(1) / before[picks, 1].sum(1), [0.025, 0.975]).tolist()
        found[f"gain of {label}"] = [gains.sum() / before[:, 1].sum(), *interval]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    out = given.out
    chats = list(islice(offrl.read(next(given.data.glob("train.*"))), LEARNT + WORKED))
    dev = list(offrl.read(next(given.data.glob("dev.*"))))

    untrained_model(chats[:LEARNT], out / "untrained")
    job = job_of(out / "live", out / "untrained", base={"epochs": 6, "lr": 3e-3, "warmup": 0.05}, methods={})
    offrl.run(job, data={"train": chats[:LEARNT], "dev": dev[:20], "test": dev[20:30]})
    live = out / "live/models/tf"
    log = out / "clicks.jsonl"
    if not log.exists():
        serve_and_work(live, log, chats[LEARNT:])

    logged = read_draws(str(log))
    written = {(chat["id"], len(messages)): gold for chat in chats for messages, gold in turns_of(chat)}
    golds = [written[each.conversation, len(each.messages)] for each in logged.requests]
    draws = logged.draws
    better = shifted(draws, golds, GAP)
    report = {"the served log": compare_lists(draws, better)}
    report["retrained"] = retraining(out / "retrained", live, log, dev[30:110])
    for turns, logs in LOGS.items():
        report[f"better, {turns} turns"] = trial(draws, golds, better, turns, logs)
    report["worse"] = trial(draws, golds, shifted(draws, golds, -GAP), WORSE_TURNS, LOGS[WORSE_TURNS])
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
