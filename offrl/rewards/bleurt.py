"""BLEURT (Sellam et al. 2020): the raw output of a regression model for (gold, candidate)."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from offrl.core.errors import UserError
from offrl.core.versions import versioned
from offrl.models.sources import local_source, model_identity
from offrl.rewards.reply_metric import MetricFunction, Replies, ReplyMetric, with_gold

if TYPE_CHECKING:
    from offrl.models.hardware import Hardware

_MAX_TOKENS = 512
_AS_REMBERT = {r"^bleurt\.": "rembert.", r"\.embedding_projection\.": ".embedding_hidden_mapping_in."}
"""The `bleurt-pytorch` port of BLEURT-20 is RemBERT under other names."""


def _load(source: str, name: str) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    import torch
    import transformers

    from offrl.models.loading import load_config, load_model, load_tokenizer

    options: dict[str, Any] = {"dtype": torch.float32}
    model_class = transformers.AutoModelForSequenceClassification
    tokenizer_class = transformers.AutoTokenizer
    stored = load_config(source, transformers.PretrainedConfig).to_dict()
    if stored.get("architectures") == ["BleurtForSequenceClassification"] and stored.get("embedding_size"):
        sizes = {"model_type": "rembert", "input_embedding_size": stored["embedding_size"]}
        options |= {"config": transformers.RemBertConfig.from_dict(stored | sizes), "key_mapping": _AS_REMBERT}
        model_class = transformers.RemBertForSequenceClassification
        tokenizer_class = transformers.DebertaV2Tokenizer
    model = load_model(model_class, source, **options)
    if model.config.num_labels != 1:
        raise UserError(f"{name} is not a BLEURT checkpoint: it has no trained head with one output.")
    return model, load_tokenizer(source, tokenizer_class, split_special_tokens=True)


@dataclass(frozen=True)
class Bleurt(ReplyMetric):
    """BLEURT (Sellam et al. 2020), a learned measure of likeness to the agent's reply."""

    source: str
    name: str = "bleurt"

    def version(self) -> Any:
        return versioned(self.name, model_identity(self.source))

    def open(self, hardware: "Hardware", stack: ExitStack) -> MetricFunction:
        import torch

        from offrl.models.language_model import positions_of
        from offrl.models.memory import in_batches, pack_budget

        model, tokenizer = _load(local_source(self.source, stack), self.source)
        model = model.to(hardware.device)
        limit = min(_MAX_TOKENS, positions_of(model.config))
        options = {"truncation": True, "max_length": limit, "return_token_type_ids": True}

        @torch.inference_mode()
        def scores(rows: Any) -> list[float]:
            batch = tokenizer.pad(list(rows), return_tensors="pt").to(hardware.device)
            return list(model(**batch).logits[:, 0].tolist())

        def metric(replies: Replies) -> list[float]:
            pairs = with_gold(replies)
            distinct = list(dict.fromkeys(pairs))
            rows = [tokenizer([gold], [text], **options) for text, gold in distinct]
            rows = [{key: value[0] for key, value in row.items()} for row in rows]
            found = in_batches(scores, rows, [len(row["input_ids"]) for row in rows], pack_budget(model))
            known = dict(zip(distinct, found, strict=True))
            return [known[pair] for pair in pairs]

        return metric
