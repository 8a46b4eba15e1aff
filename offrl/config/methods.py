"""The settings of each training method."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from offrl.config.section import Count, Fraction, FunctionName, NotNegative, Positive, Section, Share

Drawn = Annotated[int, Field(ge=0, le=256, strict=True)]
SearchKind = Literal["beam", "sample", "logs"]
Aim = Literal["clicks", "keystrokes"]
BANK = 2400
_Beta = Annotated[float, Field(ge=0, lt=1)]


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
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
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


class Base(Supervised, InEpochs):
    """The base model: teacher forcing on the whole dialogues."""

    epochs: Count = 3
    lr: NotNegative = 5e-4


class Control(Supervised, InEpochs):
    """More teacher forcing, on the gold replies of every training dialogue."""

    kind: Literal["control"] = "control"
    epochs: Count = 1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05


class Offline(InEpochs):
    """Training on stored candidates."""

    candidates: SamplingSettings = SamplingSettings()
    select: Literal["loss", "reward"] = "loss"


class TfAll(Supervised, Offline):
    """Teacher forcing on every candidate."""

    kind: Literal["tf_all"] = "tf_all"


class TfTop(Supervised, Offline):
    """Teacher forcing on the candidates with a high reward."""

    kind: Literal["tf_top"] = "tf_top"
    threshold: float | None = None
    quantile: Fraction | None = None
    gold: bool = True


class Binned(Supervised):
    """Training that conditions on a reward bin."""

    bins: Annotated[Count, Field(ge=2, le=64)] = 2
    edges: Literal["fixed", "quantile"] = "fixed"
    threshold: float | None = None
    mark_history: bool = False


class Dt(Binned, Offline):
    """Decision Transformer."""

    kind: Literal["dt"] = "dt"
    gold: bool | None = None


class Ilql(Supervised, InEpochs):
    """Implicit language Q-learning."""

    kind: Literal["ilql"] = "ilql"
    candidates: SamplingSettings = SamplingSettings()
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    tau: Annotated[float, Field(gt=0, lt=1)] = 0.7
    gamma: Fraction = 0.99
    alpha: NotNegative = 0.05
    eta: NotNegative = 1.0
    polyak: Share = 0.005
    regulariser: Literal["kl", "soft_cql", "cql"] = "kl"
    rank_by: Literal["v", "q"] = "v"
    standardise: bool = False
    gold: bool | None = None

    @property
    def needs_ref_model(self) -> bool:
        return self.regulariser != "cql"


class Dpo(Offline):
    """Direct preference optimisation."""

    kind: Literal["dpo"] = "dpo"
    lr: NotNegative = 1e-6
    beta: Positive = 0.1
    pairs: Count = 4
    gold: bool | None = None

    @property
    def needs_ref_model(self) -> bool:
        return True


class Mrt(Supervised, Offline):
    """Minimum risk training."""

    kind: Literal["mrt"] = "mrt"
    lr: NotNegative = 5e-5
    sharpness: Positive = 0.3
    blend: Fraction = 0.5
    anchor: NotNegative = 0.05


class Quark(Binned):
    """Quark: a Decision Transformer that samples new candidates each round."""

    kind: Literal["quark"] = "quark"
    rounds: Count = 5
    candidates: SamplingSettings = SamplingSettings()
    collect: SamplingSettings = SamplingSettings()
    pool: Literal["grow", "replace"] = "grow"
    gold: bool = True
    kl: NotNegative = 0.0
    entropy: NotNegative = 0.0

    @property
    def epoch_count(self) -> int:
        return self.rounds

    @property
    def needs_ref_model(self) -> bool:
        return bool(self.kl or self.entropy)


class OnPolicy(Training):
    """Training on fresh rollouts each round."""

    rounds: Count = 50
    dialogues: Count = 16
    temperature: Positive = 1.0
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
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


class Ppo(OnPolicy):
    """Proximal policy optimisation."""

    kind: Literal["ppo"] = "ppo"
    lr: NotNegative = 5e-7
    batch: Count = 2
    weight_decay: NotNegative = 1e-6
    samples: Count = 1
    passes: Count = 4
    gamma: Fraction = 1.0
    lam: Fraction = 0.95
    value_weight: NotNegative = 2.3
    value_clip: Positive = 0.2
    kl: NotNegative = 0.2
    kl_target: Positive | None = 6.0
    kl_horizon: Count = 10_000


class Grpo(OnPolicy):
    """Group relative policy optimisation."""

    kind: Literal["grpo"] = "grpo"
    lr: NotNegative = 1e-6
    samples: Annotated[Count, Field(ge=2)] = 8
    passes: Count = 1
    kl: NotNegative = 0.04


class Plugin(Offline):
    """A loss from an installed package, over each turn's replies."""

    kind: Literal["plugin"] = "plugin"
    lr: NotNegative = 1e-5
    loss: FunctionName
    options: dict[str, Any] = Field(default={})

    @property
    def needs_ref_model(self) -> bool:
        return True


class Click(Supervised, InEpochs):
    """A head that predicts each reply's chance of a click."""

    kind: Literal["click"] = "click"
    epochs: Count = 1
    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    candidates: SamplingSettings = SamplingSettings()
    bank: Annotated[Count, Field(le=8000)] = BANK
    imitation: NotNegative = 1.0
    aim: Aim = "clicks"


class Value(InEpochs):
    """A head that predicts a conversation's outcome, before and after each reply."""

    schedule: Literal["cosine", "linear", "constant"] = "linear"
    warmup: Fraction = 0.05
    gamma: Share = 1.0


class Awr(Supervised, InEpochs):
    """Advantage-weighted regression on the agents' replies."""

    kind: Literal["awr"] = "awr"
    weights: Literal["value", "return", "success"] = "value"
    beta: Positive = 0.1
    cap: Annotated[float, Field(ge=1)] = 20.0


ByReply = TfAll | TfTop | Dt | Ilql | Dpo | Mrt | Quark | Ppo | Grpo | Click | Plugin
"""The methods whose reward is a reply's own, rather than its conversation's."""
MethodSettings = ByReply | Awr | Control
