"""Candidate replies for every agent turn."""

from collections.abc import Sequence

from offrl.corpus.dialogue import Candidate, Example
from offrl.generation.decoding import Decoding, Policy, Prompt


def propose(policy: Policy, examples: Sequence[Example], decodings: Sequence[Decoding]) -> list[Example]:
    """Each turn gets its gold reply, then the policy's."""
    renderer, prompts = policy.renderer, []
    for dialogue in (example.dialogue for example in examples):
        contexts = renderer.contexts(dialogue.messages)
        prompts += [
            Prompt(f"{dialogue.id}/{dialogue.key}/{t}", renderer.prompt(contexts[t])) for t in dialogue.agent_turns
        ]
    replies = iter(policy.generate(prompts, decodings))

    def candidates(turn: int) -> list[Candidate]:
        found = enumerate(next(replies))
        return [Candidate(turn, rank, renderer.decode(ids), ids, ids[-1] != renderer.end) for rank, ids in found]

    return [example.dialogue.answered(candidates) for example in examples]
