"""What a prompted model is told at each agent turn."""

from dataclasses import dataclass

from offrl.data.dialogue import ARTICLE, ASSISTANT, TICKET, USER, Dialogue, Message

USUAL_SYSTEM = "You are a customer-service agent in a live chat. Write only your next message to the customer."
_IMPROVE = (
    "Your draft of the next message is below. Write a better one, with the same facts and purpose, and nothing else."
    "\n\n{}"
)


@dataclass(frozen=True)
class Briefing:
    """A system prompt, the chat with its grounding, and perhaps the agent's real reply."""

    system: str | None = None
    roles: tuple[str, ...] = (USER, ASSISTANT)
    """Those of the chat's own messages that are shown."""
    improves: bool = False

    def whole(self, dialogue: Dialogue) -> tuple[list[Message], dict[int, int]]:
        """All that is shown of a dialogue, and how many of those messages precede each agent turn."""
        interleaved, places = dialogue.grounding.interleaved(dialogue.messages)
        shown = [Message("system", self.system)] if self.system else []
        counts = [len(shown)]
        for message in interleaved:
            if message.role in (*self.roles, TICKET, ARTICLE):
                shown.append(message)
            counts.append(len(shown))
        return shown, {turn: counts[places[turn]] for turn in dialogue.agent_turns}

    def chats(self, dialogue: Dialogue) -> dict[int, list[Message]]:
        """The messages that each agent turn is written after."""
        shown, ends = self.whole(dialogue)
        chats = {turn: shown[:end] for turn, end in ends.items()}
        if self.improves:
            for turn, chat in chats.items():
                chat.append(Message("system", _IMPROVE.format(dialogue.messages[turn].content)))
        return chats
