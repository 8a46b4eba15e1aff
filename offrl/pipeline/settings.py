"""From a job's sections to the plain settings that tensor code takes."""

from offrl.core.config.parts import Corpus, Reward
from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, USER
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.pipeline.job import Job
from offrl.rewards.rule import FROM_BERTSCORE, RewardRule


def prompt_format_of(job: Corpus) -> PromptFormat:
    context = job.context
    roles = (USER, ASSISTANT, *sorted(set(context.include)))
    if isinstance(job, Job):
        roles += (TICKET,) if job.grounding.fields else ()
        roles += (ARTICLE,) if job.grounding.retrieves else ()
    return PromptFormat(context.window, context.sliding, roles, context.max_new_tokens, template=context.template)


def rule_of(job: Job) -> RewardRule:
    return rule_for(job.reward)


def rule_for(reward: Reward) -> RewardRule:
    is_bertscore = reward.kind.keys() <= FROM_BERTSCORE and sum(reward.kind.values()) == 1
    return RewardRule(reward.kind, reward.threshold, has_own_scale=not (is_bertscore or reward.has_threshold))
