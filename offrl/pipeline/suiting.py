"""Settings that a pretrained model cannot take, found before the stages that come first have run."""

from contextlib import ExitStack

from offrl.config.job import Job
from offrl.errors import UserError
from offrl.models.sources import local_source


def _check_history_marks(job: Job, stack: ExitStack) -> None:
    from transformers import AutoTokenizer

    from offrl.models.language_model import pretrained
    from offrl.tokens.chat import NO_HISTORY_MARKS

    if pretrained(AutoTokenizer, local_source(job.model, stack)).chat_template:
        raise UserError(NO_HISTORY_MARKS)


def _check_length(model: str, length: int, stack: ExitStack) -> None:
    import torch
    from transformers import AutoConfig, AutoModel

    from offrl.models.language_model import encoder_positions, pretrained

    with torch.device("meta"):
        most = encoder_positions(AutoModel.from_config(pretrained(AutoConfig, local_source(model, stack))))
    if length > most:
        raise UserError(f"selector.length: {model} reads at most {most} tokens.")


def check_models_suit(job: Job) -> None:
    with ExitStack() as stack:
        if job.context.template is not False and any(getattr(m, "mark_history", False) for m in job.methods.values()):
            _check_history_marks(job, stack)
        if job.selector and not job.selector.trained:
            _check_length(job.selector.model, job.selector.length, stack)
