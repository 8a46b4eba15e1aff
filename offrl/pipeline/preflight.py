"""Faults that can be found before any stage runs."""

import logging
from contextlib import ExitStack
from pathlib import Path

from offrl.core.errors import UserError
from offrl.core.storage.folder import WEB, Folder
from offrl.core.storage.stage import RUN, read_versioned
from offrl.data.dialogue import by_conversation
from offrl.data.shards import examples_of
from offrl.data.text.words import ENGLISH
from offrl.evaluation.metrics.catalogue import FEWEST_DIALOGUES, NAMES, SETTINGS
from offrl.evaluation.metrics.health import english_only
from offrl.evaluation.online.served_log import served_turns
from offrl.models.hub import ADAPTER_CONFIG, CONFIG
from offrl.models.sources import folder_of, local_source, require_model
from offrl.pipeline.job import AnyJob, Job, Regeneration, Selection
from offrl.pipeline.ray.startup import require_training_extra
from offrl.pipeline.recipes.select import SelectPlan
from offrl.pipeline.recipes.train import TrainPlan
from offrl.pipeline.session import Session
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.writers import check_keys
from offrl.rewards.encoders import require_threshold
from offrl.rewards.rule import FROM_BERTSCORE
from offrl.training.methods.dt import Binned
from offrl.training.methods.registry import spec_of
from offrl.training.methods.spec import Stages

log = logging.getLogger(__name__)
_WRITTEN = {
    "job.yaml",
    "models",
    "results.json",
    "report.html",
    "turns.parquet",
    "figures",
    "tables",
    "stages",
    "sweep",
}


def check_cluster(job: AnyJob) -> None:
    """Checks a submitted job's nodes, before the chats are read, which may take long."""
    from offrl.pipeline.ray.cluster import check_client, check_nodes

    check_client()
    device = Session.of(job).resources.device
    named = {} if isinstance(job, Regeneration) and job.endpoint else {"model": job.model}
    if not isinstance(job, Selection) and job.reward and job.reward.encoder:
        named["reward.encoder"] = job.reward.encoder
    files = {key: (folder, _marking_file(folder)) for key, name in named.items() if (folder := folder_of(name))}
    if not isinstance(job, Regeneration):
        files |= {f"reuse.{index}": (Folder.at(other), RUN) for index, other in enumerate(job.reuse)}
    check_nodes(Folder.at(job.out), files, device, job.compute)


def _marking_file(model: Folder) -> str:
    return ADAPTER_CONFIG if model.has(ADAPTER_CONFIG) else CONFIG


def check_apart(job: AnyJob) -> None:
    out = Folder.at(job.out)
    if any(not path.startswith(WEB) and f"{out}/".startswith(f"{Folder.at(path)}/") for path in job.data.paths):
        raise UserError(f"out: {out} lies inside data.path, where its files would be read as chats. Choose another.")


def _at_risk(out: Folder) -> set[str]:
    """What a run in this folder would replace, or `offrl prune` would take for its leftovers."""
    has_shards = any(name.endswith(".parquet") for name in (out / "dialogues").sizes())
    return (_WRITTEN | ({"dialogues"} if has_shards else set())) & set(out.children())


def check_folders(job: Job | Selection) -> None:
    out = Folder.at(job.out)
    if out.is_local and Path(out.uri).exists() and not Path(out.uri).is_dir():
        raise UserError(f"out: {out} is a file, not a folder.")
    if out.has(RUN):
        read_versioned(out, RUN)
    elif taken := _at_risk(out):
        raise UserError(f"out: {out} is not a run folder, and a run would overwrite its {min(taken)}. Choose another.")
    check_apart(job)
    for other in map(Folder.at, job.reuse):
        if not other.has(RUN):
            raise UserError(f"reuse: {other} is not a run folder.")


def check_models(job: Job | Selection, data: Data, plan: TrainPlan | SelectPlan) -> dict[str, str]:
    """Checks the models of a job that has work left. Returns why each metric that cannot run cannot."""
    require_training_extra()
    for key, name in plan.pretrained.items():
        require_model(name, key)
    if isinstance(plan, TrainPlan):
        _check_reward(plan)
    if isinstance(job, Job):
        _check_settings_suit_models(job)
        check_keys(job.prompted.values())
        if job.evaluate.replay:
            served_turns(job.evaluate.replay)  # a wrong log fails now, and not after the training
        if data.language != ENGLISH:
            log.warning("%s", english_only(data.language))
    conversations = by_conversation(examples_of(data.splits[job.evaluate.split].shards))
    held_out = len({number for number, _ in conversations})
    if held_out < FEWEST_DIALOGUES:
        effect = f"Under {FEWEST_DIALOGUES}, intervals are too narrow and no winner is named"
        log.warning("The %s split has %d dialogue(s). %s", job.evaluate.split, held_out, effect)
    missing = {}
    for metric, source in plan.optional_models().items():
        try:
            require_model(source, SETTINGS[metric])
        except UserError as error:
            log.warning("%s is missing: %s", NAMES[metric], error)
            missing[metric] = str(error)
    return missing


def _check_reward(plan: TrainPlan) -> None:
    """Refuses to train a method that would misread the reward, or ignore it."""
    job = plan.job
    rule = rule_of(job)
    if rule.needs_encoder:
        require_threshold(job.reward)
    kind = " and ".join(rule.terms)
    for label, method in job.methods.items():
        if all(plan.models[each].finished() for each in plan.repeats[label]):
            continue
        if spec_of(method).stages is Stages.CLICKS and not rule.terms.keys() <= FROM_BERTSCORE:
            raise UserError(
                f"methods.{label}: `click` learns clicks, and would ignore the reward {kind}. Choose another method, "
                "or train it in a job with reward.kind=bertclick."
            )


def _check_settings_suit_models(job: Job) -> None:
    marks_history = any(isinstance(method, Binned) and method.mark_history for method in job.methods.values())
    with ExitStack() as stack:
        if marks_history and job.context.template is not False:
            _check_history_marks(local_source(job.model, stack))
        if job.selector and not job.selector.trained:
            _check_length(job.selector.model, job.selector.length, stack)


def _check_history_marks(source: str) -> None:

    from offrl.models.loading import load_tokenizer
    from offrl.models.tokens.chat import NO_HISTORY_MARKS

    if load_tokenizer(source).chat_template:
        raise UserError(NO_HISTORY_MARKS)


def _check_length(model: str, length: int, stack: ExitStack) -> None:
    from transformers import AutoModel

    from offrl.models.language_model import encoder_positions
    from offrl.models.loading import load_config
    from offrl.models.stock_layers import skeleton

    most = encoder_positions(skeleton(load_config(local_source(model, stack)), AutoModel))
    if length > most:
        raise UserError(f"selector.length: {model} reads at most {most} tokens.")
