"""The metrics that a stage computes for held-out replies, and every metric's name."""

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.models.sources import anchored, local_source, model_identity
from offrl.rewards.bleurt import Bleurt
from offrl.rewards.judges import Judge, Judging, Replies, with_gold

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

NAMES = {
    "bertclick": "BERTClick",
    "strict_click": "Strict click",
    "bertscore": "BERTScore",
    "reward": "reward",
    "learned": "Learned reward",
    "bleurt": "BLEURT",
    "bleu": "BLEU",
    "meteor": "METEOR",
    "perplexity": "Perplexity",
    "r10_1": "R10@1",
    "r10_2": "R10@2",
    "r10_5": "R10@5",
    "r2_1": "R2@1",
    "p_1": "P@1",
    "mrr": "MRR",
    "map": "MAP",
    "recall_1": "Recall@1",
    "recall_2": "Recall@2",
    "recall_5": "Recall@5",
}
SETTINGS = {"perplexity": "evaluate.perplexity", "bleurt": "reward.bleurt"}
"""The key that names each optional metric's model."""


@dataclass(frozen=True)
class Overlap(Judge):
    name: str
    """bleu or meteor."""

    def version(self) -> Any:
        return 1

    def open(self, hardware: "Hardware", stack: ExitStack) -> Judging:
        from offrl.evaluation import text_metrics

        return lambda replies: [getattr(text_metrics, self.name)(*pair) for pair in with_gold(replies)]


@dataclass(frozen=True)
class Perplexity(Judge):
    """Of a reply alone, after the model's start token and with no end token. An empty reply has none."""

    source: str
    name: str = "perplexity"

    def version(self) -> Any:
        return model_identity(self.source)

    def open(self, hardware: "Hardware", stack: ExitStack) -> Judging:
        from dataclasses import replace

        import torch
        from transformers import AutoTokenizer

        from offrl.models.language_model import load_causal, positions_of, pretrained
        from offrl.models.network import Network, Request
        from offrl.tokens.markup import plain_tokenizer
        from offrl.tokens.tree import Row

        source = local_source(self.source, stack)
        lm, flat = load_causal(source, replace(hardware, dtype=torch.float32))
        tokenizer = pretrained(AutoTokenizer, source)
        network, plain, limit = Network(lm, flat), plain_tokenizer(tokenizer), positions_of(lm.config)
        start = (tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,)

        def judge(replies: Replies) -> list[float]:
            texts = [candidate.text.strip() for _, candidate in replies]
            ids = {text: tuple(plain.encode(text, add_special_tokens=False).ids[:limit]) for text in texts}
            rows = [Row(start, reply) for reply in sorted(set(filter(None, ids.values())))]
            known = {
                row.reply: math.exp(-total / len(row.reply))
                for pack, outputs in network.over([rows], Request())
                for row, total in zip(pack.rows, pack.row_sums(outputs["logprobs"]).tolist(), strict=True)
            }
            return [known.get(ids[text], math.nan) for text in texts]

        return judge


def optional_metrics(perplexity: str | None, bleurt: str | None) -> dict[str, Perplexity | Bleurt | None]:
    """None for one whose model is not named."""
    return {
        "perplexity": Perplexity(anchored(perplexity)) if perplexity else None,
        "bleurt": Bleurt(anchored(bleurt)) if bleurt else None,
    }


OVERLAPS = (Overlap("bleu"), Overlap("meteor"))
