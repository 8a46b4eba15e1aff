"""`offrl generate`: chats → dialogue shards → candidates with their scores, as a dataset."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from offrl.core.config.parts import Reward
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.stage import MANIFEST, StageFolder, fingerprint
from offrl.core.versions import versioned
from offrl.data.dataset import KIND, StoredCandidates
from offrl.data.files import sources
from offrl.data.formats.names import Reader
from offrl.data.grounding.grounder import Grounder
from offrl.data.public import read_named
from offrl.data.text.cleaning import Cleaning
from offrl.data.text.contacts import PERSONAL
from offrl.models.decoding.interface import SamplingParams
from offrl.models.sources import model_identity, our_model, require_model
from offrl.pipeline.job import SAMPLED, Regeneration
from offrl.pipeline.preflight import check_apart
from offrl.pipeline.ray.startup import announce_accepted, require_training_extra
from offrl.pipeline.runner import Runner
from offrl.pipeline.scheduler import run_stages
from offrl.pipeline.session import Session
from offrl.pipeline.settings import rule_for
from offrl.pipeline.sizing import with_shards_sized
from offrl.pipeline.stages.dataset import DatasetStage
from offrl.pipeline.stages.dataset_manifest import DatasetManifest
from offrl.pipeline.stages.dataset_scores import DatasetScoring
from offrl.pipeline.stages.generate import Generate, LoadCandidates
from offrl.pipeline.stages.ingest import grounder_of
from offrl.pipeline.stages.read_chats import Preparation, parts_to_stream
from offrl.pipeline.stages.score import reward_parts
from offrl.pipeline.stages.step import Step
from offrl.pipeline.writers import briefing_for, own_metadata, prompt_format_for, writer_identity, writing_step
from offrl.rewards.encoders import Encoder, require_threshold
from offrl.suggest.guard_file import stored_guard
from offrl.training.methods.method import sampling_of

_PROMPTING = {"system", "improve", "context", "clean", "grounding"}
_SPLITTING = {"dev_share", "test_share", "dev_from", "test_from"}
_FREE = ("path", "name", "threshold")
"""What a manifest's sections may differ in from run to run. The threshold is checked with the encoder."""


def reward_of(job: Regeneration) -> Reward | None:
    """The job's reward. One of our models fills in the encoder and the threshold that it was trained with."""
    own = own_metadata(job)
    return job.reward.over(own.reward) if job.reward and own else job.reward


def _sampling(job: Regeneration) -> SamplingParams:
    candidates = job.candidates
    if not own_metadata(job) and "search" not in candidates.model_fields_set:
        candidates = candidates.model_copy(update=SAMPLED)
    return sampling_of(candidates, job.seed)


def _preparation(job: Regeneration, folders: tuple[str, ...]) -> Preparation:
    own = own_metadata(job)
    folder = own and our_model(job.model)
    if not (own and folder):
        grounder = grounder_of(job.grounding, job.data, folders)
        cleaning = Cleaning(**job.clean.model_dump())
    elif "clean" in job.model_fields_set or job.grounding.model_fields_set - {"retriever"}:
        raise UserError(f"`clean` and `grounding` are saved with {job.model}, and cannot be changed here.")
    else:
        grounder = Grounder.of_model(folder, job.grounding.retriever, folders)
        cleaning = own.cleaning
    return Preparation(cleaning, grounder, _named_splits(job) if job.improve else None)


def _named_splits(job: Regeneration) -> set[str | None]:
    named: set[str | None] = {source.split for source in sources(job.data.path)} if job.data.path else {None}
    if None in named:
        named |= {split for split, _ in read_named(job.data, Reader(job.data, reject=lambda *_: None))}
    return named


def _writing(job: Regeneration, sampling: SamplingParams) -> tuple[Step, Step]:
    """The steps for training chats and for held-out ones, whose real replies a writer never sees."""
    if job.imports:
        return LoadCandidates(None), LoadCandidates(None)
    if not job.endpoint:
        require_model(job.model, "model")
    if own_metadata(job) and not job.model_fields_set & _PROMPTING:  # so its tokens are kept
        step = Generate(Folder.at(job.model), (sampling,))
        return step, step
    out = Folder.at(job.out).uri
    return writing_step(job, sampling, out, improves=job.improve), writing_step(job, sampling, out)


def _scoring(reward: Reward | None, roles: tuple[str, ...], folders: tuple[str, ...]) -> DatasetScoring:
    if not reward:
        return DatasetScoring()
    encoder = None
    if reward.encoder and rule_for(reward).needs_encoder:
        encoder = Encoder.of(reward)
        require_model(encoder.name, "reward.encoder")
        require_threshold(reward)
    if reward.bleurt and "bleurt" in reward.kind:
        require_model(reward.bleurt, "reward.bleurt")
    return DatasetScoring.of(encoder, reward.threshold, reward_parts(reward, roles, folders))


def _described(job: Regeneration, sampling: SamplingParams, scoring: DatasetScoring) -> dict[str, Any]:
    """The sections of the manifest that every run in one folder must agree on."""
    given = job.model_dump(mode="json", include=_PROMPTING, exclude_defaults=True, exclude={"context"})
    given |= job.context.model_dump(mode="json", exclude_unset=True)
    settings = {} if job.imports else sampling.identity() | {"precision": job.compute.precision}
    if job.improve:
        given |= job.data.model_dump(mode="json", include=_SPLITTING)
    is_folder = not job.endpoint and our_model(job.model)
    model = {"path": str(is_folder or job.model), "fingerprint": fingerprint(writer_identity(job))}
    encoder = None
    if scoring.encoder:
        identity = fingerprint(versioned("bertscore", model_identity(scoring.encoder.name)))
        encoder = asdict(scoring.encoder) | {"fingerprint": identity}
        settings["threshold"] = scoring.threshold
    return {"model": model, "encoder": encoder, "settings": settings | given}


def generate_recipe(job: Regeneration, folders: tuple[str, ...] = ()) -> DatasetStage:
    """Builds the dataset's stage, with every check that needs no chats. It writes nothing."""
    out = Folder.at(job.out)
    if job.data.path:
        sources(job.data.path)
    check_apart(job)
    sampling = _sampling(job)
    steps = _writing(job, sampling)
    briefing = briefing_for(job, prompt_format_for(job), improves=False)
    reward = reward_of(job)
    scoring = _scoring(reward, briefing.roles, folders)
    preparation = _preparation(job, folders)

    about = {"kind": KIND, **_described(job, sampling, scoring)}
    stored = _checked_folder(out, about)
    if stored.get("encoder"):
        about["encoder"] = about["encoder"] or stored["encoder"]
        about["settings"]["threshold"] = stored["settings"]["threshold"]
    cleaning = preparation.cleaning
    about["masked"] = set(cleaning.mask) == set(PERSONAL) and not cleaning.region
    about["prompt"] = {"system": None if job.imports else briefing.system, "roles": list(briefing.roles)}
    about["splits"] = job.data.model_dump(mode="json", include=_SPLITTING)
    about["reward"] = reward.kind if reward else stored.get("reward", {"bertclick": 1.0} if about["encoder"] else {})
    if "forgotten" in stored:
        about["forgotten"] = stored["forgotten"]
    manifest = DatasetManifest(out, about, wanted=scoring.versions)
    located = job.model_copy(update={"out": out.uri})  # workers have another working directory
    own = None if job.endpoint else our_model(job.model)
    guard = stored_guard(own) if own else None
    return DatasetStage(StageFolder("generate", out), (), located, manifest, preparation, *steps, scoring, guard)


def run_regeneration(job: Regeneration, folders: tuple[str, ...] = (), runner: Runner | None = None) -> dict[str, Any]:
    """Fills the dataset, and returns its manifest. `folders` may hold the modules of reward functions."""
    require_training_extra()
    stage = generate_recipe(job, folders)
    manifest = stage.manifest
    session = Session.of(job)
    stage = replace(stage, job=with_shards_sized(stage.job, session.resources))
    out = Folder.at(job.out)
    with lease(out), ExitStack() as stack:
        announce_accepted()
        if not out.has(MANIFEST):  # an earlier dataset stays usable if the new chats prove bad
            manifest.write(complete=False)
        stage = replace(stage, parts=parts_to_stream(job, lambda: session.resources.readers.workers))
        if not stage.parts:
            stage.read_everything()
        if not stage.finished():
            run_stages([stage], session.resources, runner or stack.enter_context(session.runner(out, boards=False)))
        return manifest.close()


def describe_regeneration(job: Regeneration, folders: tuple[str, ...], session: Session) -> str:
    stage = generate_recipe(job, folders)
    generators, scorers = stage.roles(session.resources)
    engine = "the endpoint" if job.endpoint else f"engine {stage.engine(session.resources).kind.name}"
    dataset = StoredCandidates.at(job.out)
    return (
        f"generation: {generators}, {engine}\n"
        f"scoring: {scorers}\n"
        f"reuse {len(dataset.manifest()['shards']) if dataset else 0:,} shards\n"
        "run   generate and score every other dialogue"
    )


def _checked_folder(out: Folder, about: dict[str, Any]) -> dict[str, Any]:
    """Returns the manifest that is there, if any, after checking that it was made as `about` says."""
    dataset = StoredCandidates.at(out.uri)
    if not dataset:
        if out.has("") and not out.is_folder():
            raise UserError(f"out: {out} is a file, not a folder.")
        if any(name != "lease.json" and not name.startswith(".") for name in out.children()):
            raise UserError(f"out: {out} holds other files. Choose a new or empty folder.")
        return {}
    stored = dataset.manifest()
    compared = [(section, key) for section in ("model", "settings") for key in stored[section] | about[section]]
    compared = [(section, key) for section, key in compared if key not in _FREE]
    if stored["encoder"] and about["encoder"]:
        compared += [("encoder", key) for key in stored["encoder"] if key not in _FREE] + [("settings", "threshold")]
    for section, key in compared:
        value = stored[section].get(key)
        if value != about[section].get(key):
            what = (
                f"another {section}" if key == "fingerprint" else f"no `{key}`" if value is None else f"{key}={value}"
            )
            raise UserError(f"{out} was made with {what}. Keep to that, or choose another folder.")
    return stored
