"""From a job's sections to the plain settings that tensor code takes."""

from offrl.config import methods as config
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


def rollout_decoding(job: Job, settings: config.Training, seed: int) -> Decoding | None:
    """How a method draws replies in the actor loop. None for one that trains outside it."""
    if isinstance(settings, config.Ppo | config.Grpo):
        return Decoding("sample", settings.samples, settings.temperature, seed)
    if isinstance(settings, config.Quark):
        return decoding_of(job.candidates.but(settings.candidates).but(settings.collect), seed)
    return Decoding() if isinstance(settings, config.Offline) and settings.select == "reward" else None


def rule_of(job: Job | Regeneration) -> RewardRule:
    return RewardRule(job.reward.kind, job.reward.threshold)
