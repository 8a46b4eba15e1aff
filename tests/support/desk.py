"""A simulated desk. Easy tickets end well whatever is said, and only on hard ones does the reply matter."""

import random

from tests.support import toy

EASY, HARD = toy.QUESTIONS[:2]
SHARES = {toy.USUAL: 0.7, toy.GOOD: 0.15, toy.BAD: 0.15}
"""How often the logged agents give each reply."""
ON_HARD = {toy.USUAL: 0.4, toy.GOOD: 0.85, toy.BAD: 0.05}


def chance(question, reply):
    """Of a good outcome. A reply that no agent gives does as badly as any."""
    return 0.9 if question == EASY else ON_HARD.get(reply, min(ON_HARD.values()))


def tickets(count, seed=0):
    """A third are never rated."""
    draw = random.Random(seed)
    for number in range(count):
        question = draw.choice((EASY, HARD))
        (reply,) = draw.choices(list(SHARES), list(SHARES.values()))
        rating = "Good" if draw.random() < chance(question, reply) else "bad"
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        yield {"id": f"{seed}-{number}", "messages": messages, "CSAT": rating if draw.random() < 2 / 3 else "offered"}


def true_outcome(model):
    """Of the model's first suggestions, with easy and hard tickets equally common."""
    firsts = {
        question: model.suggest([{"role": "user", "content": question}], 1)[0]["text"] for question in (EASY, HARD)
    }
    return sum(chance(*each) for each in firsts.items()) / 2
