"""What each label in a report stands for."""

from offrl.evaluation.schema import Results
from offrl.training.methods.registry import METHODS

_MEANINGS = {kind: spec.about for kind, spec in METHODS.items()} | {
    "prompted": "another model as it is, with one greedy reply for each turn.",
    "live": "the model that agents have now, on the same turns.",
    "words": "no language model; the logged reply that the chat's words make likeliest to be clicked.",
    "ngram": "no model; the words that most often followed in the agents' replies.",
    "commonest": "no model; always the agents' most frequent reply.",
    "tfidf": "no model; a choice by the words that texts share.",
    "selector": "a model that scores a chat and a reply together.",
    "random": "a random pick among the candidates.",
    "oracle": "the best pick, known only in hindsight.",
}


def meanings(results: Results) -> dict[str, str]:
    """The legend's line for each label, less the run's name that starts it in a comparison."""
    kinds = results["setup"].get("kinds", {})
    found = {}
    for label in [*results["methods"], *results.get("rankers", {}), *results.get("typing", {}).get("saved", {})]:
        name = label.rpartition("/")[2]
        if kinds.get(name, name) in _MEANINGS and "." not in name:
            found[name] = _MEANINGS[kinds.get(name, name)]
    return found | {"gold": "what the agent really wrote."}


def bears_on(key: str, label: str) -> bool:
    """Whether a job's key can change a row, which one method's settings do for that method alone."""
    parts = key.split(".")
    return parts[0] != "methods" or len(parts) == 1 or parts[1] == label.partition(" ")[0]
