"""A method that another package adds: a loss over one turn's replies."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field

from offrl.core.config.section import FunctionName
from offrl.core.config.training import Offline
from offrl.core.errors import UserError
from offrl.core.user_code import source_digest, user_function
from offrl.data.dialogue import Candidate
from offrl.data.shards import Shard
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.tree import Ids
from offrl.training.methods.method import Method
from offrl.training.methods.spec import MethodSpec
from offrl.training.objective import Loss, LossInputs


class Plugin(Offline):
    """A loss from an installed package, over each turn's replies."""

    usual_lr: ClassVar[float] = 1e-5

    kind: Literal["plugin"] = "plugin"
    loss: FunctionName
    options: dict[str, Any] = Field(default={})

    @property
    def needs_ref_model(self) -> bool:
        return True


class PluginMethod(Method[Plugin]):
    """Calls loss(logprobs, ref_logprobs, rewards, lengths, **options), with an entry for each distinct reply."""

    averages_groups = True
    needs_ref_logprobs = True

    @classmethod
    def code_identity(cls, settings: Plugin) -> list[str]:
        return [source_digest(settings.loss)]

    def prepare(self, shards: Sequence[Shard]) -> None:
        self._loss = user_function(self.settings.loss, (), "method")

    def samples(self, context: Ids, candidates: list[Candidate]) -> SampleGroup:
        distinct: dict[str, Candidate] = {}
        for candidate in candidates:
            distinct.setdefault(candidate.text.strip(), candidate)
        return super().samples(context, list(distinct.values()))

    def loss(self, inputs: LossInputs) -> Loss:
        pack = inputs.pack
        predictions = inputs.predictions
        per_token = predictions.logprobs, predictions.ref_logprobs, torch.ones_like(predictions.logprobs)
        logprobs, ref_logprobs, lengths = map(pack.sample_sums, per_token)
        sizes = [len(group) for group in pack.groups]
        turns = zip(*(each.split(sizes) for each in (logprobs, ref_logprobs, pack.rewards, lengths)), strict=True)
        try:
            values = torch.stack([self._loss(*turn, **self.settings.options).reshape(()) for turn in turns])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UserError(f"The loss {self.settings.loss} failed: {type(error).__name__}: {error}") from error
        return Loss(values + 0 * logprobs.sum())  # every worker must have a gradient, even for a constant loss


SPECS = [
    MethodSpec("plugin", Plugin, PluginMethod, "the base model, trained further with a loss from another package."),
]
