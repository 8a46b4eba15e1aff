"""The settings that training methods share. Each method's own are in its file."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from offrl.core.config.section import Count, Fraction, NotNegative, Positive, Section

Drawn = Annotated[int, Field(ge=0, le=256, strict=True)]
SearchKind = Literal["beam", "sample", "logs"]
Aim = Literal["clicks", "keystrokes"]
Beta = Annotated[float, Field(ge=0, lt=1)]

_USUAL_PARAMETERS = 100e6
_USUAL_STEPS = 200
"""Each `usual_lr` was chosen for a model and a run that are no larger than these."""
_LORA_GAIN = 10
_MOST_LORA_LR = 1e-3


class SamplingSettings(Section):
    """How a method's own candidates differ from the job's."""

    count: Drawn | None = None
    search: SearchKind | None = None
    temperature: Positive | None = None


class Lora(Section):
    """Low-rank adapters, trained in place of the model's own weights."""

    rank: Count = 16
    alpha: Count = 32


class Optimising(Section):
    """The optimiser and its schedule."""

    usual_lr: ClassVar[float] = 1e-4

    lr: NotNegative | None = None
    batch: Count = 4
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NotNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Fraction = 0.0
    clip: Positive = 1.0
    validate_every: Count = 1

    @property
    def epoch_count(self) -> int:
        """Epochs or rounds."""
        raise NotImplementedError

    @property
    def uses_dropout(self) -> bool:
        return False


class Training(Optimising):
    """What any language model's training may set."""

    narrows: ClassVar[bool] = False
    """It learns from the model's own replies, so a long run at a high rate would leave few of them."""

    lr_scale: Positive | None = None
    top_layers: Count | None = None
    lora: Lora | None = None

    @model_validator(mode="after")
    def _trains_one_part(self) -> "Training":
        if self.lora and self.top_layers:
            raise ValueError("give `lora` or `top_layers`, not both.")
        return self

    def identity(self, *leave_out: str) -> dict[str, Any]:
        """With the default rate, so that a model trained at an earlier default is not taken for this one."""
        return super().identity(*leave_out) | ({"usual_lr": self.usual_lr} if self.lr is None else {})

    def steps(self, dialogues: int) -> int:
        """The updates of a whole run on that many training dialogues."""
        return self.epoch_count * math.ceil(dialogues / self.batch)

    def fitted(self, parameters: int, steps: int) -> Self:
        """With the defaults that follow the model's size, LoRA and the run's length."""
        rate = self.lr
        if rate is None:
            rate = self.usual_lr * min(1, math.sqrt(_USUAL_PARAMETERS / parameters))
            if self.narrows:
                rate *= min(1, math.sqrt(_USUAL_STEPS / max(1, steps)))
            if self.lora:
                rate = min(_MOST_LORA_LR, _LORA_GAIN * rate)
        return self.model_copy(update={"lr": rate * (self.lr_scale or 1)})

    @property
    def needs_ref_model(self) -> bool:
        """Whether its loss uses a frozen copy of the model that it starts from."""
        return False


class InEpochs(Training):
    """Training that passes over a fixed dataset."""

    epochs: Count = 2

    @property
    def epoch_count(self) -> int:
        return self.epochs


class Supervised(Training):
    """Training by cross-entropy on given replies."""

    dropout: bool = False
    softmax_sample: Annotated[Count, Field(ge=16)] | None = None

    @property
    def uses_dropout(self) -> bool:
        return self.dropout


class Offline(InEpochs):
    """Training on stored candidates."""

    narrows: ClassVar[bool] = True

    candidates: SamplingSettings = SamplingSettings()
    select: Literal["loss", "reward"] = "loss"


class OnPolicy(Training):
    """Training on fresh rollouts each round."""

    usual_lr: ClassVar[float] = 5e-5
    narrows: ClassVar[bool] = True

    rounds: Count = 50
    dialogues: Count = 16
    samples: Count = 1
    passes: Count = 1
    temperature: Positive = 0.7
    kl: NotNegative = 0.01
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    schedule: Literal["cosine", "linear", "constant"] = "constant"
    validate_every: Count = 10
    ratio_clip: Positive = 0.2
    continuous: bool = False
    overlap: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _overlap_samples_as_it_is(cls, given: Any) -> Any:
        return {"temperature": 1.0} | given if isinstance(given, dict) and given.get("overlap") else given

    def steps(self, dialogues: int) -> int:
        return self.passes * super().steps(min(dialogues, self.dialogues))

    @model_validator(mode="after")
    def _sampler_is_known(self) -> "OnPolicy":
        if self.overlap and self.temperature != 1:
            raise ValueError("`overlap` needs a `temperature` of 1, at which engines give their log-probabilities.")
        return self

    @property
    def epoch_count(self) -> int:
        return self.rounds

    @property
    def needs_ref_model(self) -> bool:
        return True
