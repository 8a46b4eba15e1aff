"""From a job's sections to the plain settings that tensor code takes."""

from offrl.config import methods as config
from offrl.config.job import Corpus, Job, Regeneration
from offrl.config.parts import Candidates
from offrl.corpus.cleaning import Cleaning
from offrl.corpus.dialogue import ARTICLE, ASSISTANT, TICKET, USER
from offrl.generation.interface import SamplingParams
from offrl.rewards.rule import RewardRule
from offrl.tokens.prompt_format import PromptFormat


def cleaning_of(job: Corpus) -> Cleaning:
    return Cleaning(**job.clean.model_dump())


def prompt_format_of(job: Corpus) -> PromptFormat:
    context = job.context
    roles = (USER, ASSISTANT, *sorted(set(context.include)))
    if isinstance(job, Job):
        roles += (TICKET,) if job.grounding.fields else ()
        roles += (ARTICLE,) if job.grounding.retrieves else ()
    return PromptFormat(context.window, context.sliding, roles, context.max_new_tokens, template=context.template)


def sampling_of(wanted: Candidates, seed: int) -> SamplingParams:
    if wanted.search == "beam":
        return SamplingParams("beam", wanted.count)
    return SamplingParams("sample", wanted.count, wanted.temperature, seed)


def rollout_sampling(job: Job, settings: config.Training, seed: int) -> SamplingParams | None:
    """How a method draws replies in the actor loop. None for one that trains outside it."""
    if isinstance(settings, config.Ppo | config.Grpo):
        return SamplingParams("sample", settings.samples, settings.temperature, seed)
    if isinstance(settings, config.Quark):
        return sampling_of(job.candidates.but(settings.candidates).but(settings.collect), seed)
    return SamplingParams() if isinstance(settings, config.Offline) and settings.select == "reward" else None


def rule_of(job: Job | Regeneration) -> RewardRule:
    return RewardRule(job.reward.kind, job.reward.threshold)
