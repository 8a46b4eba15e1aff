"""Candidate replies for every agent turn."""

from collections.abc import Sequence

from offrl.data.briefing import Briefing
from offrl.data.dialogue import Candidate, Dialogue, Example
from offrl.data.formats.own_words import without_thoughts
from offrl.models.decoding.interface import InferenceEngine, Prompt, SamplingParams
from offrl.models.tokens.prompt_format import Renderer
from offrl.models.tokens.tree import Ids


def _contexts(renderer: Renderer, dialogue: Dialogue, briefing: Briefing | None) -> list[Ids]:
    """One for each agent turn."""
    if briefing is None:
        contexts = renderer.contexts(dialogue.messages, dialogue.grounding)
        return [contexts[turn] for turn in dialogue.agent_turns]
    if briefing.improves:
        return [renderer.contexts(chat)[-1] for chat in briefing.chats(dialogue).values()]
    shown, ends = briefing.whole(dialogue)
    contexts = renderer.contexts(shown)
    return [contexts[end] for end in ends.values()]


def propose(
    engine: InferenceEngine,
    examples: Sequence[Example],
    samplings: Sequence[SamplingParams],
    briefing: Briefing | None = None,
) -> list[Example]:
    """Gives each agent turn its gold reply, and then the policy's. A `briefing` is for a model that is prompted."""
    renderer = engine.renderer
    prompts = [
        Prompt(f"{dialogue.id}/{dialogue.key}/{turn}", renderer.prompt(context))
        for dialogue in (example.dialogue for example in examples)
        for turn, context in zip(dialogue.agent_turns, _contexts(renderer, dialogue, briefing), strict=True)
    ]
    replies = iter(engine.generate(prompts, samplings))

    def candidate(turn: int, rank: int, ids: Ids) -> Candidate:
        text, cut_off = renderer.written(ids)
        if briefing:
            return Candidate(turn, rank, without_thoughts(text).strip(), cut_off=cut_off)
        return Candidate(turn, rank, text, ids, cut_off)

    def candidates(turn: int) -> list[Candidate]:
        return [candidate(turn, rank, ids) for rank, ids in enumerate(next(replies))]

    return [example.dialogue.answered(candidates) for example in examples]
