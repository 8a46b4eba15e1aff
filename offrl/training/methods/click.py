"""The click method: its dataset, and the bank's head, which is fitted afresh and calibrated after each epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from offrl.data.shards import Shard
from offrl.models.click_model import ClickModel
from offrl.models.metadata import CLICK_HEAD
from offrl.models.network import ForwardRequest, part
from offrl.rewards.click_labels import MOST_TURNS, Scores
from offrl.training.dataset import Dataset
from offrl.training.methods.bank_fitting import bank_loss, fitted_bank_head, fitted_offset
from offrl.training.methods.click_loss import BankTurn, Click, ClickMethod
from offrl.training.methods.spec import MethodSpec, Stages
from offrl.training.methods.task import MethodTask
from offrl.training.trainer import Evaluation


@dataclass
class ClickTask(MethodTask):
    """Trains on every turn's scores over the bank, beside the candidates."""

    method: ClickMethod

    def dataset(self, epoch: int) -> Dataset:
        bank = Dataset.of_shards(self.bank_train, self.method.bank_groups)
        return self._ready(bank.plus(Dataset.of_shards(self.train, self.method.groups)))

    def _turns(self, shards: Sequence[Shard]) -> tuple[Tensor, Tensor]:
        """The state before each reply, and the bank's labels there. Every worker gets all, in one order."""
        kept: list[Shard] = []
        turns = 0
        for shard in shards:
            if turns < MOST_TURNS:
                kept.append(shard)
                turns += sum(len(example.dialogue.agent_turns) for example in shard.only().read())
        found: list[tuple[int, Tensor, Scores]] = []
        dataset = Dataset.of_shards(kept, self.method.bank_prompts)
        for pack, predictions in self.learner.infer(dataset, ForwardRequest(logprobs=False)):
            for sample, state in zip(pack.samples, predictions.hidden.cpu(), strict=True):
                assert isinstance(sample, BankTurn)
                found.append((hash(sample.prompt), state.clone(), sample.scores))
        ordered = sorted(chain.from_iterable(self.learner.workers.gather(found)), key=lambda each: (each[0], *each[2]))
        states = [state for _, state, _ in ordered]
        labels = self.method.labels.table([scores for *_, scores in ordered])
        return torch.stack(states) if states else torch.empty(0, self.model.hidden_size), labels

    def _replies(self) -> Tensor:
        """[replies, 2] the log-odds of each dev candidate, and its label."""
        rows = []
        for pack, predictions in self.learner.infer(Dataset.of_shards(self.dev, self.method.groups)):
            found = self.method.forecast(pack, predictions)
            rows += torch.stack([found.reply_logits, found.reply_labels], 1).tolist()
        return torch.tensor(list(chain.from_iterable(self.learner.workers.gather(rows)))).view(-1, 2)

    def _fit(self, train: tuple[Tensor, Tensor], dev: tuple[Tensor, Tensor], replies: Tensor) -> Evaluation:
        labels = self.method.labels
        self._bank_head = fitted_bank_head(labels, *train, self.learner.device)
        states, targets = dev
        logits = self._bank_head(states)
        firsts, picks = logits.max(1)
        clicks = targets[torch.arange(len(picks)), picks].round()
        self._offsets = fitted_offset(firsts, clicks), fitted_offset(replies[:, 0], replies[:, 1].round())
        if not len(states):
            return Evaluation()
        metrics = {"validation_bank_clicks": float(clicks.mean())}
        if len(replies):
            metrics["validation_reply_loss"] = float(F.binary_cross_entropy_with_logits(*replies.T))
        return Evaluation.of_loss(float(bank_loss(logits, targets, labels).mean())).plus(metrics)

    def validate(self) -> Evaluation:
        """Fits the bank's head and measures its loss. Only the first worker, which exports, keeps the head."""
        fit = partial(self._fit, self._turns(self.bank_train), self._turns(self.bank_dev), self._replies())
        return self.learner.workers.lead(fit)

    def export(self, weights: dict[str, Tensor], path: Path) -> None:
        super().export(weights, path)
        labels = self.method.labels
        head = part(weights, "head.") | self._bank_head.state_dict(prefix="bank.")
        aim = self.method.settings.aim
        ClickModel.write(path, head, labels.overlap, replies=labels.replies, offsets=list(self._offsets), aim=aim)


SPECS = [
    MethodSpec(
        "click",
        Click,
        ClickMethod,
        "a head that predicts each reply's chance of a click, and picks a logged reply or the model's own.",
        Stages.CLICKS,
        ClickTask,
        CLICK_HEAD,
    ),
]
