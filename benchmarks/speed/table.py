"""Measurements as ratios beside their targets."""

from statistics import fmean, geometric_mean
from typing import Any

_RATIOS = [
    ("Fine-tuning", "fine-tune", "offrl", "TRL", 20),
    ("Fine-tuning", "fine-tune", "offrl", "paper", 50),
    ("Fine-tuning", "products", "offrl", "matrix products", 0.5),
    ("Fine-tuning with `softmax_sample`", "fine-tune", "offrl, sampled", "TRL", None),
    ("Fine-tuning with `softmax_sample`", "fine-tune", "offrl, sampled", "paper", None),
    ("Base model", "base", "offrl", "paper", None),
    ("5 beams", "beam", "offrl", "transformers", 5),
    ("5 beams", "beam", "offrl", "vLLM", 2),
    ("5 beams", "beam", "offrl", "paper", 15),
    ("5 samples", "sample", "offrl", "transformers", 5),
    ("5 samples", "sample", "offrl", "vLLM", 1.8),
    ("BERTScore", "score", "offrl", "bert_score", 8),
    ("BERTScore", "score", "offrl", "bert_score in bf16", None),
    ("GRPO round", "grpo", "offrl", "TRL", 15),
    ("DPO epoch", "dpo", "offrl", "TRL", 10),
]
_JOB = {"base": ("paper", 10), "beam": ("paper", 9.4), "score": ("bert_score", 5 * 9.4), "fine-tune": ("paper", 282)}
"""Each stage's rival, and its units for one ABCD dialogue of 9.4 agent turns, with the paper's 10 and 5 epochs."""


def _row(
    work: str, against: str, ratios: list[float], target: float | None, note: str = "", most: bool = False
) -> dict:
    ratio = geometric_mean(ratios)
    met = None if target is None else (ratio <= target if most else ratio >= target)
    spread = {"ratio": ratio, "low": min(ratios), "high": max(ratios)}
    return {"work": work, "against": against, **spread, "target": target, "met": met, "note": note}


def _contests(found: dict[str, Any]) -> list[dict]:
    rows = []
    for work, contest, ours, rival, target in _RATIOS:
        if rival in (rates := found.get(contest, {}).get("rates", {})):
            ratios = [mine / theirs for mine, theirs in zip(rates[ours], rates[rival], strict=True)]
            mine, theirs = (geometric_mean(rates[name]) for name in (ours, rival))
            rows.append(_row(work, rival, ratios, target, f"{mine:.3g} and {theirs:.3g} {found[contest]['unit']}/s"))
    if _JOB.keys() <= found.keys():

        def cost(repeat: int, ours: bool) -> float:
            return sum(
                n / found[stage]["rates"]["offrl" if ours else rival][repeat] for stage, (rival, n) in _JOB.items()
            )

        repeats = range(len(found["base"]["rates"]["offrl"]))
        mine, theirs = ([cost(repeat, ours) for repeat in repeats] for ours in (True, False))
        note = f"{geometric_mean(mine):.1f} and {geometric_mean(theirs):.0f} s a dialogue"
        rows.append(_row("The whole job", "paper", [b / a for a, b in zip(mine, theirs, strict=True)], 25, note))
    return rows


def _scaling(found: dict[str, Any]) -> list[dict]:
    rows = []
    spare = {f"{kind}, with a core to spare,": runs for kind, runs in found.get("spare", {}).items()}
    for kind, runs in (found.get("ray", {}) | spare).items():
        ratios = [a["seconds"] / b["seconds"] for a, b in zip(runs["ray"], runs["in-process"], strict=True)]
        start = ", ".join(
            f"{geometric_mean(run['start-up'] for run in each):.0f} s {name}" for name, each in runs.items()
        )
        rows.append(_row(f"Time to {kind} on Ray", "one process", ratios, 1.1, f"start-up {start}", most=True))
    for kind, runs in found.get("workers", {}).items():
        one, two = (sum(run.values()) for run in runs)
        note = f"{one:.0f} and {two:.0f} s, of which {runs[1]['start-up']:.0f} s start-up"
        rows.append(_row(f"Two workers {kind}", "one", [one / two], 1.7, note))
    for key, target in {"seconds": 11, "stage seconds": 11, "driver MB": 1.2, "worker MB": 1.2}.items():
        if "size" in found:
            small, large = (run[key] for run in found["size"])
            note = f"{large:.0f} and {small:.0f}"
            rows.append(_row(f"Ten times the dialogues: {key}", "the usual size", [large / small], target, note, True))
    return rows


def _overheads(found: dict[str, Any]) -> list[dict]:
    rows = []

    def add(work: str, against: str, pair: Any, unit: str, target: float | None, most: bool = False) -> None:
        rows.append(_row(work, against, [pair[0] / pair[1]], target, f"{pair[0]:.4g} and {pair[1]:.4g} {unit}", most))

    if sync := found.get("sync"):
        add("Bytes in a LoRA sync", "the whole model", [size / 1e6 for size in sync["bytes"]], "MB", 0.02, True)
        add("Speed of a full sync", "the first release", list(map(fmean, sync["seconds"]))[::-1], "s", 3)
    if overlap := found.get("overlap"):
        add("Rounds an hour with overlap", "none", [fmean(run["round_seconds"]) for run in overlap.values()], "s", 1.4)
    if "tiny" in found:
        add("A tiny job's time on Ray", "the latest release", found["tiny"], "s", 0.5, True)
    if reading := found.get("reading"):
        add("Reading on two workers", "one", reading["seconds"], "s", 1.5)
        rows.append(_row("Input read before the first candidates", "all", [reading["share"]], 0.1, most=True))
    if shards := found.get("shards"):
        for name, target in {"lora": 0.5, "whole": None}.items():
            sizes = {key: size / 1e6 for key, size in (shards[name] | {"model": shards["model"]}).items()}
            add(
                f"A ZeRO-3 worker's peak at load, {name}",
                "the model",
                (sizes["loading"], sizes["model"]),
                "MB",
                target,
                True,
            )
            add(f"Its memory after a step, {name}", "the plan", (sizes["after a step"], sizes["planned"]), "MB", None)
    return rows


def ratios(found: dict[str, Any]) -> list[dict]:
    return _contests(found) + _scaling(found) + _overheads(found)


def markdown(rows: list[dict]) -> str:
    lines = ["| Work | Against | Ratio | Range | Target | Measured |", "|---|---|---|---|---|---|"]
    for row in rows:
        spread = f"{row['low']:.3g} to {row['high']:.3g}" if row["low"] < row["high"] else ""
        target = "" if row["target"] is None else f"{row['target']:g}, {'met' if row['met'] else 'missed'}"
        lines.append(f"| {row['work']} | {row['against']} | {row['ratio']:.3g} | {spread} | {target} | {row['note']} |")
    return "\n".join(lines)
