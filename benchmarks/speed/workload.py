"""The rows that every contender gets, taken from a finished run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from transformers import AutoTokenizer

from offrl.data.dialogue import Example
from offrl.data.shards import Shard, examples_of
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.prompt_format import Renderer
from offrl.pipeline.job_file import load_job
from offrl.pipeline.run import planned

_POSITIONS = 1024


@dataclass(frozen=True)
class Inputs:
    model: Path
    pretrained: str
    data: dict[str, Any]
    scored: list[Shard]
    """Training dialogues, with the gold reply and five scored beams for each turn."""

    @classmethod
    def of_run(cls, run: Path) -> "Inputs":
        job = yaml.safe_load((run / "job.yaml").read_text())
        with planned(load_job(job, [f"out={run}"]), ()) as (_, plan, _):
            scored = next(stage.candidates for stage in plan.trained().values() if stage.candidates).outputs
        return cls(run.resolve() / "models/tf", job["model"], job["data"], scored)

    def examples(self) -> list[Example]:
        return list(examples_of(self.scored))

    def batches(self, sizes: list[int]) -> list[list[dict[str, Any]]]:
        """Consecutive dialogues as plain values, since the peers' environments have no offrl."""
        renderer = Renderer(
            AutoTokenizer.from_pretrained(self.model), ModelMetadata.read(self.model).prompt_format, _POSITIONS
        )

        def plain(example: Example) -> dict[str, Any]:
            contexts = renderer.contexts(example.dialogue.messages)
            turns = [
                {
                    "turn": turn,
                    "prompt": renderer.prompt(contexts[turn]),
                    "replies": [
                        {"text": c.text, "ids": renderer.reply(c.text, c.tokens), "score": c.bertscore} for c in found
                    ],
                }
                for turn, found in example.by_turn().items()
            ]
            return example.dialogue.as_dict() | {"turns": turns, "whole": contexts[-1]}

        examples = examples_of(self.scored)
        return [[plain(next(examples)) for _ in range(size)] for size in sizes]
