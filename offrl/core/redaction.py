"""Keeping secrets out of whatever is printed or stored."""

import os
import re

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|KEY|KEY_ID|APIKEY|CREDENTIALS?)$", re.IGNORECASE)
_SHORTEST = 8
"""Hiding a shorter value would garble ordinary words."""
NAMED = "OFFRL_SECRETS"
"""Lists further variables to hide."""


def redacted(text: str) -> str:
    """Hides the passwords and queries of URLs, and the values of variables that are named like secrets."""
    named = os.environ.get(NAMED, "").split(",")
    values = [value for name, value in os.environ.items() if name in named or _SECRET_NAME.search(name)]
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN) if len(value) >= _SHORTEST else text
    text = re.sub(r"(?<=://)[^\s/@:]+:\S+?@", f"{HIDDEN}@", text)
    return re.sub(r"(://[^\s?]+\?)[^\s=]+=[^\s,'\"]*", rf"\1{HIDDEN}", text)
