"""The chat template that a model is saved with, so that other programs prompt it as offrl does."""

import json

from offrl.data.dialogue import ASSISTANT
from offrl.models.tokens.prompt_format import PromptFormat

_MARKERS = "{#- offrl's markers -#}"
_BEFORE = "{#- offrl's reward token -#}{%- set enable_thinking = false -%}{%- set offrl_text %}"
_AFTER = "{% endset -%}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def marker_template(prompt_format: PromptFormat) -> str:
    """A marker's spelling in a message is broken up, so that it stays text."""
    best = "".join(prompt_format.reward_markers[-1:])
    start = prompt_format.markers[0]
    edges = {role: list(prompt_format.edges(role)) for role in prompt_format.roles}
    opening = best + edges[ASSISTANT][0]
    if prompt_format.mark_history:
        edges[ASSISTANT][0] = opening
    return (
        f"{_MARKERS}{{%- set edges = {json.dumps(edges)} -%}}{start}"
        "{%- for message in messages if message.role in edges and message.content -%}"
        "{%- set text = message.content if message.content is string"
        " else message.content | map(attribute='text') | join('\\n') -%}"
        "{{ edges[message.role][0] }}{{ text | replace('<_', '< _') }}{{ edges[message.role][1] }}"
        f"{{%- endfor -%}}{{%- if add_generation_prompt -%}}{opening}{{%- endif -%}}"
    )


def with_reward_token(template: str, asking: str, answering: str) -> str:
    """A model's own template, whose generation prompt ends in `answering` where it ended in `asking`."""
    kept = f"offrl_text[:-{len(asking)}]" if asking else "offrl_text"
    ending = f"{{{{ {kept} + {_literal(answering)} if add_generation_prompt else offrl_text }}}}"
    source = template.removesuffix("\n")  # which Jinja drops only at the very end
    return f"{_BEFORE}{source}{_AFTER}{ending}"


def own_template(saved: str) -> str | None:
    """The template that the model came with, if it had one."""
    if saved.startswith(_MARKERS):
        return None
    return saved.removeprefix(_BEFORE).rpartition(_AFTER)[0] if saved.startswith(_BEFORE) else saved
