"""The GPU path, on random weights of real shapes. It needs only torch and transformers: python -m benchmarks.gpu

`--tiny` runs the same code on small shapes, on any device.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf

from benchmarks.speed.stock import generate
from benchmarks.work import needed_operations, product_rate, seconds
from offrl.models.decoding.interface import Prompt, SamplingParams
from offrl.models.decoding.tree_decoder import TreeDecoder
from offrl.models.hardware import Hardware
from offrl.models.language_model import LanguageModel
from offrl.models.memory import pack_budget
from offrl.models.network import Network
from offrl.models.tokens.packing import SampleGroup, pack
from offrl.models.tokens.tree import Sample
from offrl.pipeline.rehearsal.random_inputs import (
    PROMPT_FORMAT,
    Likelihood,
    random_dialogues,
    random_encoder,
    random_policy,
    text_pairs,
)
from offrl.rewards.bertscore import BertScore
from offrl.rewards.encoders import Encoder
from offrl.training.backend import Optimisation, TorchBackend
from offrl.training.learner import Learner

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 300}
_LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_ROBERTA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 17, "num_attention_heads": 16}
_SHAPES = {
    "distilGPT2": hf.GPT2Config(n_layer=6),
    "roberta-large": hf.RobertaConfig(**_ROBERTA, max_position_embeddings=514),
    "GPT-2 medium": hf.GPT2Config(n_layer=24, n_embd=1024, n_head=16),
    "Llama 1B": hf.LlamaConfig(**_LLAMA, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True),
}
_TINY = {
    "tiny Llama": hf.LlamaConfig(**_SMALL, intermediate_size=32, num_key_value_heads=1),
    "tiny RoBERTa": hf.RobertaConfig(**_SMALL, intermediate_size=32),
}
_FLAT_ROWS = 32
_DIALOGUES = 32


def _rates(hardware: Hardware, contenders: dict[str, tuple[float, Callable[[], Any]]]) -> dict[str, list[float]]:
    """Units a second in three alternating repeats, after one that warms up."""
    rounds = [{name: n / seconds(hardware, work) for name, (n, work) in contenders.items()} for _ in range(4)]
    return {name: [each[name] for each in rounds[1:]] for name in contenders}


def _flat_step(path: Path, hardware: Hardware, rows: list[Sample], pad_to: int | None) -> Callable[[], None]:
    """Rows sorted by length in the hardware's precision; or the paper's recipe, padded and in fp32."""
    lm = hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(hardware.device)
    optimiser = torch.optim.AdamW(lm.parameters(), 1e-6, fused=True)
    rows, size = sorted(rows, key=lambda row: len(row.inputs)), _FLAT_ROWS // 4 if pad_to else _FLAT_ROWS

    def step() -> None:
        for part in (rows[start : start + size] for start in range(0, len(rows), size)):
            width = pad_to or len(part[-1].inputs) + 1
            labels = [[-100] * len(r.prompt) + [*r.reply] + [-100] * (width - len(r.inputs) - 1) for r in part]
            ids = [[*r.prompt, *r.reply] + [0] * (width - len(r.inputs) - 1) for r in part]
            with torch.autocast(hardware.device.type, torch.bfloat16, not pad_to and hardware.dtype != torch.float32):
                loss = lm(torch.tensor(ids, device=lm.device), labels=torch.tensor(labels, device=lm.device)).loss
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def _training(path: Path, hardware: Hardware, dialogues: list[list[SampleGroup]], peak: float) -> dict[str, Any]:
    rows = [row for turns in dialogues for turn in turns for row in turn]
    model = LanguageModel.load(path, PROMPT_FORMAT, Hardware(hardware.device, torch.float32))
    network = Network(model.lm, model.flat)
    backend = TorchBackend(network, Optimisation(1e-6), hardware)
    # The rivals' weights and optimisers share the device.
    learner = Learner(network, Likelihood(), backend, hardware.device, pack_budget(model.lm, training=True) // 2)
    some, few = rows[: len(rows) // 4], rows[:_FLAT_ROWS]
    contenders = {
        "offrl": (len(rows), lambda: learner.step(dialogues, 1e-6, 0)),
        "flat rows": (len(some), _flat_step(path, hardware, some, None)),
        "paper": (len(few), _flat_step(path, hardware, few, 512)),
    }
    rates, needed = _rates(hardware, contenders), sum(needed_operations(model.lm, pack(each)) for each in dialogues)
    return rates | {"matrix products": [peak * len(rows) / needed] * 3}


def _decoding(path: Path, hardware: Hardware, dialogues: list[list[SampleGroup]], search: str) -> dict[str, Any]:
    prompts, decoder = (
        [Prompt("", turn[0].prompt) for turns in dialogues for turn in turns],
        TreeDecoder(path, hardware),
    )
    stock = hf.AutoModelForCausalLM.from_pretrained(path, dtype=hardware.dtype).to(hardware.device)
    contenders = {
        "offrl": (len(prompts), lambda: decoder.generate(prompts, [SamplingParams(search, 5)])),
        "transformers": (len(prompts), lambda: generate(stock, [list(p.tokens) for p in prompts], search, 128)),
    }
    return _rates(hardware, contenders)


def _scoring(path: Path, hardware: Hardware, dialogues: list[list[SampleGroup]], layer: int) -> dict[str, Any]:
    """The rival only embeds each distinct text, in fp32 batches of 64 as bert_score does, so it is flattered."""
    pairs = text_pairs(dialogues)
    ours = BertScore(Encoder(str(path), layer, 0.0), hardware, cache_bytes=1)
    stock, tokenizer = hf.AutoModel.from_pretrained(path).to(hardware.device), hf.AutoTokenizer.from_pretrained(path)
    texts = sorted({text for pair in pairs for text in pair}, key=len)

    @torch.inference_mode()
    def embed() -> None:
        for start in range(0, len(texts), 64):
            stock(**tokenizer(texts[start : start + 64], padding=True, return_tensors="pt").to(hardware.device))

    def score() -> None:
        ours([("4", "5")])  # empties its cache
        ours(pairs)

    return _rates(hardware, {"offrl": (len(pairs), score), "stock fp32": (len(pairs), embed)})


def measure(tiny: bool) -> Iterator[tuple[str, Callable[[], dict[str, list[float]]]]]:
    """Each contest's name and a function that runs it, smallest first."""
    hardware = Hardware.detect()
    peak = product_rate(hardware, 128 if tiny else None)
    for name, config in (_TINY if tiny else _SHAPES).items():
        dialogues = random_dialogues(1 if tiny else _DIALOGUES, config.vocab_size)
        with tempfile.TemporaryDirectory() as scratch:
            if config.model_type == "roberta":
                raw = random_encoder(config, Path(scratch))
                yield f"{name}, BERTScore pairs", partial(_scoring, raw, hardware, dialogues, config.num_hidden_layers)
                continue
            path = random_policy(config, Path(scratch))
            yield f"{name}, training rows", partial(_training, path, hardware, dialogues, peak)
            for search in ("beam", "sample"):
                yield f"{name}, turns of 5 {search}s", partial(_decoding, path, hardware, dialogues, search)


def _show(work: str, rates: dict[str, list[float]]) -> None:
    print(f"{work}: {median(rates['offrl']):,.0f} a second", flush=True)
    for rival in list(rates)[1:]:
        low, middle, high = sorted(a / b for a, b in zip(rates["offrl"], rates[rival], strict=True))
        print(f"  {middle:.3g} × {rival} ({low:.3g} to {high:.3g})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu/bench.json"), help="written after each contest")
    parser.add_argument("--minutes", type=float, default=5, help="no contest starts after this")
    given = parser.parse_args()
    if not (given.tiny or torch.cuda.is_available()):
        parser.error("there is no GPU. --tiny runs on a CPU.")
    deadline = time.monotonic() + 60 * given.minutes
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    figures = {"device": device, "torch": torch.__version__, "rates": {}}
    given.out.parent.mkdir(parents=True, exist_ok=True)
    for work, contest in measure(given.tiny):
        if time.monotonic() > deadline:
            print(f"Out of time before {work}")
            break
        figures["rates"][work] = contest()
        given.out.write_text(json.dumps(figures, indent=1))
        _show(work, figures["rates"][work])
