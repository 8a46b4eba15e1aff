"""The settings that training methods share. Each method's own are in its file."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from offrl.core.config.section import Count, Fraction, NotNegative, Positive, Section

Drawn = Annotated[int, Field(ge=0, le=256, strict=True)]
SearchKind = Literal["beam", "sample", "logs"]
Aim = Literal["clicks", "keystrokes"]
Beta = Annotated[float, Field(ge=0, lt=1)]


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

    lr: NotNegative = 1e-4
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

    top_layers: Count | None = None
    lora: Lora | None = None

    @model_validator(mode="after")
    def _trains_one_part(self) -> "Training":
        if self.lora and self.top_layers:
            raise ValueError("give `lora` or `top_layers`, not both.")
        return self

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

    candidates: SamplingSettings = SamplingSettings()
    select: Literal["loss", "reward"] = "loss"


class OnPolicy(Training):
    """Training on fresh rollouts each round."""

    rounds: Count = 50
    dialogues: Count = 16
    samples: Count = 1
    passes: Count = 1
    temperature: Positive = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    schedule: Literal["cosine", "linear", "constant"] = "constant"
    validate_every: Count = 10
    ratio_clip: Positive = 0.2
    continuous: bool = False
    overlap: bool | None = None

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
