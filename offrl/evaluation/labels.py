"""What each label in a report stands for."""

from offrl.evaluation.schema import Results

_MEANINGS = {
    "tf": "the base model, trained on the agents' own replies (teacher forcing).",
    "control": "the base model, trained further on the agents' replies, with no reward.",
    "tf_all": "the base model, trained further on the agents' replies and on all of its own candidates.",
    "tf_top": "the base model, trained further on the replies that scored well.",
    "dt": "a Decision Transformer, trained on replies marked good or bad, and then asked for a good one.",
    "dpo": "direct preference optimisation, trained to prefer a clicked reply to an unclicked one.",
    "mrt": "minimum risk training, which raises the expected reward over a turn's candidates.",
    "ilql": "implicit language Q-learning, in which a learned value steers the base model.",
    "quark": "Quark, a Decision Transformer that adds its own new replies each round.",
    "ppo": "proximal policy optimisation, trained on its own samples.",
    "grpo": "group relative policy optimisation, trained on groups of its own samples.",
    "click": "a head that predicts each reply's chance of a click, and picks a logged reply or the model's own.",
    "awr": "advantage-weighted regression, trained most on the agents' replies that led to better outcomes.",
    "words": "no language model; the logged reply that the chat's words make likeliest to be clicked.",
    "value": "a model that estimates the conversation's outcome after a reply.",
    "ngram": "no model; the words that most often followed in the agents' replies.",
    "commonest": "no model; always the agents' most frequent reply.",
    "tfidf": "no model; a choice by the words that texts share.",
    "selector": "a model that scores a chat and a reply together.",
    "random": "a random pick among the candidates.",
    "oracle": "the best pick, known only in hindsight.",
}


def meanings(results: Results) -> dict[str, str]:
    """In a comparison of runs, a label starts with its run's name."""
    kinds = results["setup"].get("kinds", {})
    found = {}
    for label in [*results["methods"], *results.get("rankers", {}), *results.get("typing", {}).get("saved", {})]:
        name = label.rpartition("/")[2]
        if kinds.get(name, name) in _MEANINGS and "." not in name:
            found[name] = _MEANINGS[kinds.get(name, name)]
    return found | {"gold": "what the agent really wrote."}
