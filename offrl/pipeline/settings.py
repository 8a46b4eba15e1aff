"""From a job's sections to the plain settings that tensor code takes."""

from offrl.config.job import Corpus, Job, Regeneration
from offrl.config.parts import Candidates
from offrl.corpus.cleaning import Cleaning
from offrl.corpus.dialogue import ASSISTANT, USER
from offrl.generation.decoding import Decoding
from offrl.rewards.rule import RewardRule
from offrl.tokens.markup import Markup


def cleaning_of(job: Corpus) -> Cleaning:
    return Cleaning(**job.clean.model_dump())


def markup_of(job: Corpus) -> Markup:
    context = job.context
    roles = (USER, ASSISTANT, *sorted(set(context.include)))
    return Markup(context.window, context.sliding, roles, context.max_new_tokens, template=context.template)


def decoding_of(wanted: Candidates, seed: int) -> Decoding:
    if wanted.search == "beam":
        return Decoding("beam", wanted.count)
    return Decoding("sample", wanted.count, wanted.temperature, seed)


def rule_of(job: Job | Regeneration) -> RewardRule:
    return RewardRule(job.reward.kind, job.reward.threshold)
