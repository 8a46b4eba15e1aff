"""From a help desk's markup to the text that a customer read."""

import re

from offrl.data.formats.names import Reader

_CONVERTED = "messages turned from HTML into text"
_DOCUMENT = re.compile(r"\s*<(?:!doctype|html|body|div|p|span|table|ul|ol)[\s>]", re.IGNORECASE)
_CLOSED = re.compile(r"(</\w+|<br ?/?)>$", re.IGNORECASE)
_SLACK_LINK = re.compile(r"<([^<>|]*)(?:\|([^<>]*))?>")


def _is_html(text: str, markup: str | None, option: bool | None) -> bool:
    """Whether a text is HTML: by its column, or because it opens and closes with a tag."""
    if option is not None:
        return option
    return markup == "html" or bool(_DOCUMENT.match(text) and _CLOSED.search(text.rstrip()[-20:]))


def _slack_link(link: re.Match[str], reader: Reader) -> str:
    """A link's label, or the name of whoever is mentioned."""
    target, label = link.groups()
    if target.startswith(("@", "#")):
        unknown = "someone" if target[0] == "@" else "channel"
        return target[0] + (label or reader.handles.get(target[1:], unknown))
    if target.startswith("!") and not label:
        return "@team" if target.startswith("!subteam") else f"@{target[1:]}"
    return label or target.removeprefix("mailto:")


def as_text(text: str, markup: str | None, reader: Reader) -> str:
    """`markup` is what the text's column is known to hold."""
    if "<" not in text and "&" not in text:
        return text
    reader.applied.add("html")
    if markup == "mrkdwn":
        text = _SLACK_LINK.sub(lambda link: _slack_link(link, reader), text)
        return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")  # Slack escapes only these
    if not _is_html(text, markup, reader.options.html):
        return text
    from inscriptis import get_text

    reader.remarks[_CONVERTED] += 1
    return "\n".join(line.strip() for line in get_text(text).strip().splitlines())
