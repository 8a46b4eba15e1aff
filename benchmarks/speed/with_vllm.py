"""vLLM with its prefix cache. Its own beam search takes no stop id and is far slower, so beams use offrl's search."""

from pathlib import Path

from benchmarks.speed.contender import Batch, Clock, Run, turns_of
from offrl.models.decoding.interface import VLLM, EngineConfig, Prompt, SamplingParams
from offrl.models.decoding.vllm_engine import VllmEngine
from offrl.models.hardware import Hardware


def beam(model: Path, precision: str) -> Run:
    engine = VllmEngine(model, Hardware.detect(precision), EngineConfig(VLLM, beams=5))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        prompts = [Prompt("", tuple(turn["prompt"])) for turn in turns_of(batch)]
        with clock.timing(len(prompts)):
            engine.generate(prompts, [SamplingParams("beam", 5)])

    return run


def sample(model: Path, precision: str) -> Run:
    engine = VllmEngine(model, Hardware.detect(precision), EngineConfig(VLLM, beams=5))

    def run(batch: Batch, mode: None, clock: Clock) -> None:
        prompts = [turn["prompt"] for turn in turns_of(batch)]
        with clock.timing(len(prompts)):
            engine.ask(prompts, n=5, max_tokens=32, stop_token_ids=[engine.renderer.end])

    return run
