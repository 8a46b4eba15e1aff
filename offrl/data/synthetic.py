"""A small synthetic support corpus for the demo. No person wrote or received these chats."""

import random
from collections.abc import Iterator

from offrl.data.dialogue import ASSISTANT, USER, Dialogue, Message

_ITEMS = ("kettle", "lamp", "jacket", "backpack", "keyboard", "blender", "tent", "desk fan")
_GREETINGS = ("Hello, how can I help you today?", "Hi, how can I help you today?", "Hello! How may I help you?")
_ASKS = ("Could you give me your order number?", "Can you give me your order number?", "What is your order number?")
_CLOSINGS = (
    "You're welcome, have a good day!",
    "You're welcome, have a nice day!",
    "You are welcome. Have a great day!",
)
_STOCK = "One moment."
"""The commonest single reply, though less common than the helpful wordings together."""
_TOPICS = (
    (
        ("My {} has not arrived.", "Where is the {} I ordered?"),
        ("Your {} is on its way.", "The {} is on its way to you.", "Good news, your {} is on the way."),
    ),
    (
        ("I want to return my {}.", "Can I send this {} back?"),
        (
            "I sent a return label for your {}.",
            "I have emailed a return label for the {}.",
            "I've sent you a return label for the {}.",
        ),
    ),
    (
        ("My {} arrived broken.", "The {} does not work."),
        ("I will send you a new {}.", "We will send a new {} today.", "Sorry, I'll send a replacement {}."),
    ),
    (
        ("I was charged twice for a {}.", "You billed me two times for the {}."),
        (
            "I have refunded the extra charge.",
            "The extra charge has been refunded.",
            "I've just refunded that extra charge.",
        ),
    ),
)


def synthetic_dialogues(count: int, seed: int = 0) -> Iterator[Dialogue]:
    draw = random.Random(seed)
    for number in range(count):
        item = draw.choice(_ITEMS)
        (problems, answers) = draw.choice(_TOPICS)
        texts = [
            draw.choice(_GREETINGS),
            draw.choice(problems).format(item),
            draw.choice(_ASKS),
            f"It is {draw.randrange(1000, 10000)}.",
            _STOCK if draw.random() < 0.35 else draw.choice(answers).format(item),
            draw.choice(("Thanks.", "Thank you!", "Great, thanks.")),
            draw.choice(_CLOSINGS),
        ]
        messages = (Message((ASSISTANT, USER)[index % 2], text) for index, text in enumerate(texts))
        yield Dialogue(f"synthetic-{number}", tuple(messages))
