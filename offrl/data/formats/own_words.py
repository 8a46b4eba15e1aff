"""What a message's author said to the other side, without quoted e-mails, a model's thoughts or its tool calls."""

import re

import quotequail

from offrl.data.dialogue import ASSISTANT
from offrl.data.formats.names import Reader

THOUGHTS = "thoughts dropped"
_UNQUOTED = "messages whose quoted e-mails were removed"
_SEARCHED_LINES = 300
_SEARCHED_CHARACTERS = 20_000
_REPLY_ABOVE = re.compile(
    r"[#=*_>-][#=*_> -]{0,40}(?:please )?(?:type|write|reply|respond|enter|do not write)[a-z ]{0,25}"
    r" (?:above|below) this line[#=*_. -]*"
    r"|(?:^|please )(?:(?:type|write|enter) your )?(?:reply|response) above this line[#=*_. -]*"
    r"|^##- .{1,100} -##",  # Zendesk's, in any language
    re.IGNORECASE | re.MULTILINE,
)
_INTRODUCTION = re.compile(
    r"^(?=.{0,200}\d{4}).{0,200}<[^\s@]{1,64}@\S{1,200}>.{0,40}[:\uff1a]\s*$"
    r"|\bOn (?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|\d|\w{3} \d).{0,40}\d:\d\d.{0,150} wrote:"
    r"|-{2,9} ?(?i:original message) ?--",
    re.MULTILINE,
)
"""What quotequail misses: a date and an address in any language, and an e-mail whose line breaks were lost."""
_DATED_OR_QUOTED = re.compile(r"\d:\d\d|\d{4}|@|\n\s*>")
_THOUGHT_NAMES = "think|thinking|thought|reasoning|scratchpad"
_THOUGHT = re.compile(rf"<({_THOUGHT_NAMES})>.*?(?:</\1>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z)", re.DOTALL | re.IGNORECASE)
_THOUGHT_END = re.compile(rf"</(?:{_THOUGHT_NAMES})>|<\|channel\|>final<\|message\|>")
"""A chat template may have opened the thought itself."""
_CALL = re.compile(r"<(tool_calls?|function_calls?|functioncall)>(.*?)(?:</\1>|\Z)|\[TOOL_CALLS\](.*)", re.DOTALL)


def may_hold_more(text: str) -> bool:
    """A quick test that most chat messages fail."""
    return "\n" in text or "<" in text or "[T" in text or "--" in text or "wrote:" in text or "this line" in text


def _quoted_from(text: str) -> int | None:
    """Where quotequail finds an earlier e-mail. A journey's "From:" and "To:" are none, nor is a quoted policy."""
    found = quotequail.unwrap(text) or {}
    above = found.get("text_top", "")
    start = text.find(above) + len(above)
    if found.get("type") == "reply":
        is_mail = bool(_DATED_OR_QUOTED.search("\n".join(text[start:].lstrip().split("\n")[:3])))
    elif found.get("type") == "forward":
        is_mail = bool(above) and "from" in found and ("subject" in found or "@" in found["from"])
    else:
        is_mail = bool(above) and not above.endswith(":") and "text_bottom" not in found
    return start if is_mail else None


def _without_quotes(text: str) -> str:
    """Answers that are written between or below lines quoted with > are kept."""
    marker = _REPLY_ABOVE.search(text[:_SEARCHED_CHARACTERS])
    if marker:  # a help desk puts it at the top of its own e-mails
        text = text[: marker.start()].strip() or text[marker.end() :].strip()
    top = "\n".join(text[:_SEARCHED_CHARACTERS].split("\n")[:_SEARCHED_LINES])
    introduction = _INTRODUCTION.search(top)
    starts = [start for start in (_quoted_from(top), introduction and introduction.start()) if start is not None]
    if not starts:
        return text
    below = text[min(starts) :].lstrip().splitlines()
    first_quoted = next((index for index, line in enumerate(below[:4]) if line.startswith(">")), len(below))
    answers = [line for line in below[first_quoted:] if line.strip() and not line.startswith(">")]
    return "\n".join([text[: min(starts)].rstrip(), *answers]).strip()


def without_thoughts(text: str) -> str:
    return _THOUGHT_END.split(_THOUGHT.sub("", text))[-1]


def own_words(role: str, text: str, reader: Reader) -> tuple[str, list[str]]:
    """What was said, and the tool calls that were written into it."""
    if role in ("system", "tool") or not may_hold_more(text):
        return text, []
    calls = []
    if role == ASSISTANT:
        spoken = without_thoughts(text)
        if spoken != text:
            reader.counts[THOUGHTS] += 1
        calls = [(call[2] or call[3] or "").strip() for call in _CALL.finditer(spoken)]
        if calls or spoken != text:
            text = _CALL.sub("", spoken).strip()
    new = _without_quotes(text)
    if new != text:
        reader.remarks[_UNQUOTED] += 1
    return new, [call for call in calls if call]
