"""Where the scored candidates that methods train on come from."""

from dataclasses import dataclass, replace
from functools import cached_property

from offrl.core.config.data import Clean
from offrl.core.config.parts import Candidates, Teacher, Writer
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import fingerprint
from offrl.core.versions import versioned
from offrl.data.dataset import BERTSCORE_ALONE, StoredCandidates
from offrl.data.shards import Shard
from offrl.data.splits import cleaning_of
from offrl.data.text.words import ENGLISH
from offrl.models.decoding.interface import SamplingParams
from offrl.pipeline.graph import Graph
from offrl.pipeline.job import Job
from offrl.pipeline.settings import rule_of
from offrl.pipeline.stages.call import CallStage
from offrl.pipeline.stages.generate import AskEndpoint, Generate, LoadCandidates, MineReplies, Retrieve, ScoreBank
from offrl.pipeline.stages.ingest import Data
from offrl.pipeline.stages.map import MapStage, add_map
from offrl.pipeline.stages.privacy import guard_of
from offrl.pipeline.stages.score import Scoring
from offrl.pipeline.stages.train import TrainStage
from offrl.pipeline.writers import step_identity, writer_identity, writing_step
from offrl.training.methods.method import sampling_of


@dataclass(frozen=True)
class CandidateSource:
    """Adds the stages that give candidates: from the base model, a dataset, or the logs' stock replies."""

    graph: Graph
    job: Job
    data: Data
    base: TrainStage
    scoring: Scoring

    @cached_property
    def guard(self) -> CallStage:
        """Added once, since it reads the starting model's guard, and may have to learn it."""
        return guard_of(self.graph, self.job, self.data)

    def generated(
        self, title: str, model: TrainStage, samplings: tuple[SamplingParams, ...], shards: list[Shard]
    ) -> MapStage:
        identity = [model.key, [each.identity() for each in samplings], self.job.compute.engine]
        return add_map(self.graph, title, Generate(model.store, samplings), identity, shards, needs=[model])

    @property
    def validation_shards(self) -> list[Shard]:
        return self.data.sampled_shards("dev") if self.data.samples["dev"].turns else self.data.shards("dev")

    def on_dev(self, label: str, model: TrainStage) -> MapStage:
        """A model's scored greedy replies on the dialogues that training validates on."""
        title = f"{label} for validation"
        return self.scoring.scored(title, self.generated(title, model, (SamplingParams(),), self.validation_shards))

    def written(self, title: str, writer: Writer, sampling: SamplingParams, split: str, is_row: bool) -> MapStage:
        """The replies of a model that is used as it is: for a row of the report, or as a teacher's candidates."""
        job = self.job
        improves = isinstance(writer, Teacher) and writer.improve and split == "train" and not is_row
        step = writing_step(writer, sampling, Folder.at(job.out).uri, job.context.include, improves)
        if isinstance(step, AskEndpoint):
            step = replace(step, answers_all=is_row)
            model = writer_identity(writer)
        else:
            model = [writer_identity(writer, self.graph.revisions.identity(writer.model)), job.compute.engine]
        shards = self.data.shards(split) if is_row else self.data.sampled_shards(split)
        return add_map(self.graph, title, step, [model, step_identity(step), is_row], shards)

    def retrieved(self, baseline: str) -> MapStage:
        data = self.data
        settings = self.job.evaluate
        step = Retrieve(baseline, tuple(data.shards("train")), settings.top_k)
        identity = [baseline, data.splits["train"].key, settings.top_k]
        if data.language != ENGLISH:  # it decides how replies are split into words
            identity.append(data.language)
        return add_map(self.graph, f"{baseline} on {settings.split}", step, identity, data.shards(settings.split))

    def with_rewards(self, split: str, wanted: Candidates) -> MapStage:
        title, stage = self._candidates(split, wanted, rule_of(self.job).needs_encoder)
        return self.scoring.with_rewards(title, stage)

    def written_with_bertscore(self, split: str, wanted: Candidates) -> MapStage:
        """Candidates for a model that judges replies. Beams replace mined ones, which the gold reply chose."""
        if wanted.search == "logs":
            wanted = wanted.model_copy(update={"search": "beam"})
        return self._candidates(split, wanted, needs_bertscore=True)[1]

    def bank_scores(self, split: str, size: int) -> MapStage:
        """Scores the bank's replies on every dialogue of the split, whatever `candidates.share` is."""
        threshold = self.job.reward.threshold
        step = ScoreBank(self.scoring.encoder, tuple(self.data.shards("train")), threshold, size)
        identity = [self.scoring.versions["encoder"], self.data.splits["train"].key, threshold, size]
        title = f"of {size:,} replies for {split}"
        return add_map(self.graph, title, step, versioned("click_bank", identity), self.data.shards(split))

    def _candidates(self, split: str, wanted: Candidates, needs_bertscore: bool) -> tuple[str, MapStage]:
        """A title for the stages that follow, and the last stage so far."""
        if wanted.search == "logs":
            return self._mined(split, wanted.count)
        title = f"{wanted.count} {wanted.search}s a turn for {split}"
        sampling = sampling_of(wanted, self.job.seed)
        if self.job.teacher:
            stage = self.written(f"the teacher's {title}", self.job.teacher, sampling, split, is_row=False)
        elif self.data.splits["train"].has_candidates:
            return self._loaded(split, wanted.count, needs_bertscore)
        else:
            stage = self.generated(title, self.base, (sampling,), self.data.sampled_shards(split))
        return title, self.scoring.with_bertscore(title, stage) if needs_bertscore else stage

    def _loaded(self, split: str, count: int, needs_bertscore: bool) -> tuple[str, MapStage]:
        dataset = StoredCandidates.at(self.job.data.path) if isinstance(self.job.data.path, str) else None
        manifest = dataset.manifest() if dataset else {}
        held = manifest.get("settings", {}).get("count", count)
        if count > held:
            raise UserError(
                f"{self.job.data.path} holds {held} candidates a turn. Set candidates.count to at most that."
            )
        title = f"{count} stored candidates a turn for {split}"
        stage = add_map(self.graph, title, LoadCandidates(count), [count], self.data.sampled_shards(split))
        if not needs_bertscore:
            return title, stage
        shards = manifest.get("shards", {}).values()
        is_scored = all("bertscore" in entry.get("scores", BERTSCORE_ALONE) for entry in shards)
        if not (is_scored and manifest.get("encoder") and self.scoring.any_encoder):
            return title, self.scoring.with_bertscore(title, stage)
        model, layer, baseline = self.scoring.versions["encoder"]
        stored = [manifest["encoder"][key] for key in ("fingerprint", "layer", "baseline")]
        same_encoder = [fingerprint(model), layer, baseline] == stored
        is_masked_already = self.job.clean == Clean() and manifest.get("masked")
        if same_encoder and (is_masked_already or not cleaning_of(self.job)):  # this job would compute the same scores
            return title, self.scoring.with_close_calls_rescored(title, stage)
        return title, self.scoring.with_bertscore(title, stage)

    def _mined(self, split: str, count: int) -> tuple[str, MapStage]:
        title = f"{count} stock replies a turn for {split}"
        threshold = self.job.reward.threshold
        step = MineReplies(self.scoring.encoder, tuple(self.data.sampled_shards("train")), threshold, count)
        identity = [self.scoring.versions["encoder"], self.data.samples["train"].key, threshold, count]
        stage = add_map(self.graph, title, step, versioned("stock_replies", identity), self.data.sampled_shards(split))
        return title, self.scoring.with_close_calls_rescored(title, stage)
