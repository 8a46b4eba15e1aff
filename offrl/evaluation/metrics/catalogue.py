"""The metrics that a stage computes for held-out replies, and every metric's name."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from offrl.core.versions import VERSIONS, versioned
from offrl.models.sources import anchored, local_source, model_identity
from offrl.models.tokens.prompt_format import plain_tokenizer
from offrl.models.tokens.tree import Sample
from offrl.rewards.bleurt import Bleurt
from offrl.rewards.reply_metric import MetricFunction, Replies, ReplyMetric, with_gold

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
FEWEST_DIALOGUES = 10
"""With fewer held out, a percentile bootstrap is far too sure of itself."""
SETTINGS = {"perplexity": "evaluate.perplexity", "bleurt": "reward.bleurt"}
"""The key that names each optional metric's model."""


@dataclass(frozen=True)
class Overlap(ReplyMetric):
    """A measure of the words that a reply shares with the agent's."""

    name: str
    """bleu or meteor."""

    def version(self) -> Any:
        return VERSIONS[self.name]

    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction:
        from offrl.evaluation.metrics import text_metrics

        function = {"bleu": text_metrics.bleu, "meteor": text_metrics.meteor}[self.name]
        return lambda replies: [function(*pair) for pair in with_gold(replies)]


@dataclass(frozen=True)
class Perplexity(ReplyMetric):
    """The perplexity of a reply alone, after the start token and with no end token. An empty reply has none."""

    source: str
    name: str = "perplexity"

    def version(self) -> Any:
        return versioned(self.name, model_identity(self.source))

    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction:
        import torch

        from offrl.models.language_model import load_causal, positions_of
        from offrl.models.loading import load_tokenizer
        from offrl.models.network import ForwardRequest, Network

        source = local_source(self.source, stack)
        lm, flat = load_causal(source, replace(hardware, dtype=torch.float32))
        tokenizer = load_tokenizer(source)
        network = Network(lm, flat)
        plain = plain_tokenizer(tokenizer)
        limit = positions_of(lm.config)
        start = (tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id,)

        def metric(replies: Replies) -> list[float]:
            texts = [candidate.text.strip() for _, candidate in replies]
            ids = {text: tuple(plain.encode(text, add_special_tokens=False).ids[:limit]) for text in texts}
            rows = [Sample(start, reply) for reply in sorted(set(filter(None, ids.values())))]
            known = {
                row.reply: math.exp(-total / len(row.reply))
                for pack, outputs in network.over([rows], ForwardRequest())
                for row, total in zip(pack.samples, pack.sample_sums(outputs["logprobs"]).tolist(), strict=True)
            }
            return [known.get(ids[text], math.nan) for text in texts]

        return metric


def optional_metrics(perplexity: str | None, bleurt: str | None) -> dict[str, Perplexity | Bleurt | None]:
    """The metrics that need a model, with None for one whose model is not named."""
    return {
        "perplexity": Perplexity(anchored(perplexity)) if perplexity else None,
        "bleurt": Bleurt(anchored(bleurt)) if bleurt else None,
    }


OVERLAPS = (Overlap("bleu"), Overlap("meteor"))
