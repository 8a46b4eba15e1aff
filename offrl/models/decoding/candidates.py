"""Candidate replies for every agent turn."""

from collections.abc import Sequence

from offrl.data.dialogue import Candidate, Example
from offrl.models.decoding.interface import InferenceEngine, Prompt, SamplingParams


def propose(engine: InferenceEngine, examples: Sequence[Example], samplings: Sequence[SamplingParams]) -> list[Example]:
    """Gives each agent turn its gold reply, and then the policy's."""
    renderer = engine.renderer
    prompts = []
    for dialogue in (example.dialogue for example in examples):
        contexts = renderer.contexts(dialogue.messages, dialogue.grounding)
        prompts += [
            Prompt(f"{dialogue.id}/{dialogue.key}/{t}", renderer.prompt(contexts[t])) for t in dialogue.agent_turns
        ]
    replies = iter(engine.generate(prompts, samplings))

    def candidates(turn: int) -> list[Candidate]:
        found = enumerate(next(replies))
        return [Candidate(turn, rank, renderer.decode(ids), ids, ids[-1] != renderer.end) for rank, ids in found]

    return [example.dialogue.answered(candidates) for example in examples]
