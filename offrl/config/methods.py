"""The settings of each training method."""

from typing import Annotated, Literal

from pydantic import Field, model_validator

from offrl.config.section import Count, Fraction, NotNegative, Positive, Section, Share

Drawn = Annotated[int, Field(ge=0, le=256, strict=True)]
Search = Literal["beam", "sample", "logs"]
_Beta = Annotated[float, Field(ge=0, lt=1)]


class Drawing(Section):
    """How a method's own candidates differ from the job's."""

    count: Drawn | None = None
    search: Search | None = None
    temperature: Positive | None = None


class Lora(Section):
    rank: Count = 16
    alpha: Count = 32


class Optimising(Section):
    lr: NotNegative = 1e-4
    batch: Count = 4
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    weight_decay: NotNegative = 0.0
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    warmup: Fraction = 0.0
    clip: Positive = 1.0
    validate_every: Count = 1


class Training(Optimising):
    top_layers: Count | None = None
    lora: Lora | None = None

    @model_validator(mode="after")
    def _trains_one_part(self) -> "Training":
        if self.lora and self.top_layers:
            raise ValueError("give `lora` or `top_layers`, not both.")
        return self


class Supervised(Training):
    dropout: bool = False
    softmax_sample: Annotated[Count, Field(ge=16)] | None = None


class Base(Supervised):
    epochs: Count = 3
    lr: NotNegative = 5e-4


class Offline(Training):
    epochs: Count = 2
    candidates: Drawing = Drawing()
    select: Literal["loss", "reward"] = "loss"


class TfAll(Supervised, Offline):
    kind: Literal["tf_all"] = "tf_all"


class TfTop(Supervised, Offline):
    kind: Literal["tf_top"] = "tf_top"
    threshold: float | None = None
    quantile: Fraction | None = None
    gold: bool = True


class Binned(Supervised):
    bins: Annotated[Count, Field(ge=2, le=64)] = 2
    edges: Literal["fixed", "quantile"] = "fixed"
    threshold: float | None = None
    mark_history: bool = False


class Dt(Binned, Offline):
    kind: Literal["dt"] = "dt"


class Ilql(Supervised):
    kind: Literal["ilql"] = "ilql"
    epochs: Count = 2
    candidates: Drawing = Drawing()
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    tau: Annotated[float, Field(gt=0, lt=1)] = 0.7
    gamma: Fraction = 0.99
    alpha: NotNegative = 0.05
    eta: NotNegative = 1.0
    polyak: Share = 0.005
    regulariser: Literal["kl", "soft_cql", "cql"] = "kl"
    rank_by: Literal["v", "q"] = "v"
    standardise: bool = False


class Dpo(Offline):
    kind: Literal["dpo"] = "dpo"
    lr: NotNegative = 1e-6
    beta: Positive = 0.1
    pairs: Count = 4


class Mrt(Supervised, Offline):
    kind: Literal["mrt"] = "mrt"
    lr: NotNegative = 5e-5
    sharpness: Positive = 0.3
    blend: Fraction = 0.5
    anchor: NotNegative = 0.05


class Quark(Binned):
    kind: Literal["quark"] = "quark"
    rounds: Count = 5
    candidates: Drawing = Drawing()
    collect: Drawing = Drawing()
    pool: Literal["grow", "replace"] = "grow"
    gold: bool = True
    kl: NotNegative = 0.0
    entropy: NotNegative = 0.0


class OnPolicy(Training):
    rounds: Count = 50
    dialogues: Count = 16
    temperature: Positive = 1.0
    betas: tuple[_Beta, _Beta] = (0.9, 0.95)
    schedule: Literal["cosine", "linear", "constant"] = "constant"
    validate_every: Count = 10
    ratio_clip: Positive = 0.2
    continuous: bool = False


class Ppo(OnPolicy):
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
    kind: Literal["grpo"] = "grpo"
    lr: NotNegative = 1e-6
    samples: Annotated[Count, Field(ge=2)] = 8
    passes: Count = 1
    kl: NotNegative = 0.04


MethodSettings = TfAll | TfTop | Dt | Ilql | Dpo | Mrt | Quark | Ppo | Grpo
