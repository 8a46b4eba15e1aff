"""From a job's sections to the plain settings that tensor code takes."""

from offrl.core.config.parts import Corpus
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, USER
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.job import Job, Regeneration
from offrl.rewards.rule import RewardRule


def prompt_format_of(job: Corpus) -> PromptFormat:
    context = job.context
    roles = (USER, ASSISTANT, *sorted(set(context.include)))
    if isinstance(job, Job):
        roles += (TICKET,) if job.grounding.fields else ()
        roles += (ARTICLE,) if job.grounding.retrieves else ()
    return PromptFormat(context.window, context.sliding, roles, context.max_new_tokens, template=context.template)


def rule_of(job: Job | Regeneration) -> RewardRule:
    return RewardRule(job.reward.kind, job.reward.threshold)
