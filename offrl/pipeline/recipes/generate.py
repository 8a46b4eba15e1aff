"""`offrl generate`: chats → dialogue shards → candidates with their scores, as a dataset."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.lease import lease
from offrl.core.storage.stage import MANIFEST, StageFolder, fingerprint
from offrl.core.versions import versioned
from offrl.data.dataset import KIND, StoredCandidates
from offrl.data.files import sources
from offrl.data.text.contacts import PERSONAL
from offrl.models.metadata import ModelMetadata, require_whole
from offrl.models.sources import model_identity, require_model
from offrl.pipeline.job import Regeneration
from offrl.pipeline.preflight import check_apart
from offrl.pipeline.ray.startup import announce_accepted, require_training_extra
from offrl.pipeline.runner import Runner
from offrl.pipeline.scheduler import run_stages
from offrl.pipeline.session import Session
from offrl.pipeline.sizing import with_shards_sized
from offrl.pipeline.stages.dataset import DatasetStage
from offrl.pipeline.stages.dataset_manifest import DatasetManifest
from offrl.pipeline.stages.generate import Generate
from offrl.pipeline.stages.read_chats import parts_to_stream
from offrl.pipeline.stages.score import ScoreClicks
from offrl.rewards.encoders import Encoder, require_threshold
from offrl.training.methods.method import sampling_of


def generate_recipe(job: Regeneration) -> DatasetStage:
    """Builds the dataset's stage, with every check that needs no chats. It writes nothing."""
    out = Folder.at(job.out)
    model = Folder.at(job.model)
    metadata = ModelMetadata.of_writer(model)
    reward = job.reward.over(metadata.reward)
    require_whole(model)
    encoder = Encoder.named(reward.encoder, reward.layer, reward.baseline)
    sampling = sampling_of(job.candidates, job.seed)
    if job.data.path:
        sources(job.data.path)
    check_apart(job)
    require_model(encoder.name, "reward.encoder")
    require_threshold(reward)
    made_with = {
        "model": {"path": str(model), "fingerprint": fingerprint(model_identity(str(model)))},
        "encoder": asdict(encoder) | {"fingerprint": fingerprint(versioned("bertscore", model_identity(encoder.name)))},
        "settings": asdict(sampling) | {"threshold": reward.threshold, "precision": job.compute.precision},
    }
    _check_folder(out, made_with)
    about: dict[str, Any] = {"kind": KIND, **made_with}
    dataset = StoredCandidates.at(out.uri)
    cleaning = metadata.cleaning
    about["masked"] = set(cleaning.mask) == set(PERSONAL) and not cleaning.region
    if dataset and "forgotten" in dataset.manifest():
        about["forgotten"] = dataset.manifest()["forgotten"]
    manifest = DatasetManifest(out, about)
    located = job.model_copy(update={"out": out.uri, "model": model.uri})  # workers have another working directory
    steps = Generate(model, (sampling,)), ScoreClicks(encoder, reward.threshold)
    return DatasetStage(StageFolder("generate", out), (), located, manifest, *steps)


def run_regeneration(job: Regeneration, runner: Runner | None = None) -> dict[str, Any]:
    """Fills the dataset, and returns its manifest."""
    require_training_extra()
    stage = generate_recipe(job)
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


def describe_regeneration(job: Regeneration, session: Session) -> str:
    stage = generate_recipe(job)
    generators, scorers = session.resources.overlapped
    dataset = StoredCandidates.at(job.out)
    return (
        f"generation: {generators}, engine {stage.engine(session.resources).kind.name}\n"
        f"scoring: {scorers}\n"
        f"reuse {len(dataset.manifest()['shards']) if dataset else 0:,} shards\n"
        "run   generate and score every other dialogue"
    )


def _check_folder(out: Folder, made_with: dict[str, dict[str, Any]]) -> None:
    dataset = StoredCandidates.at(out.uri)
    if dataset:
        stored = dataset.manifest()
        for section, wanted in made_with.items():
            for key, value in stored[section].items():
                if key not in ("path", "name") and value != wanted[key]:
                    what = f"another {section}" if key == "fingerprint" else f"{key}={value}"
                    raise UserError(f"{out} was made with {what}. Keep to that, or choose another folder.")
    elif out.has("") and not out.is_folder():
        raise UserError(f"out: {out} is a file, not a folder.")
    elif any(name != "lease.json" and not name.startswith(".") for name in out.children()):
        raise UserError(f"out: {out} holds other files. Choose a new or empty folder.")
