"""Finds e-mail addresses, card numbers and phone numbers in a text."""

import re
import unicodedata
from collections.abc import Iterator

import regex

from offrl.data.text.words import UNSPACED

PERSONAL = ("email", "card", "phone")
_LETTER = rf"[\w--[{UNSPACED}]]"
_EMAIL = regex.compile(
    rf"(?V1)(?<![{_LETTER}.+\-])[{_LETTER}.+'\-]{{1,64}}@(?:[{_LETTER}\-]{{1,63}}\.){{1,8}}[{_LETTER}--\d]{{2,24}}"
)
# Inside a lookahead, so that a number just before a card does not hide it.
_CARD = re.compile(
    r"(?<!\d)(?=[2-6])(?=(\d{13,19}|\d{4}(?:[\s.-]{1,3}\d{4}){3}|\d{4}[\s.-]{1,3}\d{6}[\s.-]{1,3}\d{4,5})(?!\d))"
)
_DIGIT_GROUPS = re.compile(r"(?<![\dA-Za-z$€£¥#_=])(?<!\w[-/])(?<!\d[.,:])\(?\+?\d(?:[ \xa0()./-]{0,3}\d){7,30}(?!\d)")
_DATE_OR_AMOUNT = re.compile(r"\d{4}([-./])\d\d\1\d\d(?!\d)|\d\d?([-./])\d\d?\2(?:19|20)\d\d(?!\d)|\d{1,3}(\.\d{3})+$")
_ANOTHER_KIND = re.compile(
    r"(?i)(?:\b(?:order|id|account|invoice|tracking|ref|reference|ticket|serial|pedido|commande)\b|bestell\w*|订单号?)"
    r"(?:\s+(?:number|no\.?|is|was|ist|lautet))*[\s:：#是为]*$"
)
_ROLE_ADDRESS = re.compile(
    r"(?:[\w.-]*(?:support|service|help|hilfe|returns|billing|contact|kontakt|soporte|kefu)[\w.-]*"
    r"|info|care|team|sales|orders|hello|privacy|office|refunds|feedback)@"
)
_FREE_CALL = re.compile(r"1?8(?:00|88|77|66|55|44|33)\d{7}|(?:0|\d\d)?80[08]\d{6,7}|400\d{7}")


def _phones_anywhere(text: str) -> Iterator[tuple[int, int]]:
    """Runs of 9 to 15 digits, unless they read as a date, an amount, or the number of something else."""
    for match in _DIGIT_GROUPS.finditer(text):
        digits = sum(map(str.isdigit, match[0]))
        if match[0].lstrip("(").startswith("+"):
            yield match.span()
        elif digits >= 9 and (digits <= 11 or not match[0].isdigit() or match[0].startswith("00")):
            before = text[max(0, match.start() - 40) : match.start()]
            if not (_DATE_OR_AMOUNT.match(match[0]) or _ANOTHER_KIND.search(before)):
                yield match.span()


def personal_data(kind: str, text: str, region: str | None = None) -> Iterator[tuple[int, int]]:
    """Where `text` holds an e-mail address, a card number that passes its checksum, or a phone number.

    With a `region`, a phone number must be valid when dialled from there.
    """
    if kind == "email":
        yield from (match.span() for match in _EMAIL.finditer(text if "@" in text else ""))
    elif kind == "card":
        from stdnum import luhn

        for match in _CARD.finditer(text):
            if luhn.is_valid(contact_key(match[1])):
                yield match.span(1)
    elif region is None:
        yield from _phones_anywhere(text)
    elif sum(map(str.isdigit, text)) > 5:
        from phonenumbers import Leniency, PhoneNumberMatcher

        yield from ((found.start, found.end) for found in PhoneNumberMatcher(text, region, Leniency.VALID))


def contact_key(contact: str) -> str:
    """One spelling for an address in any letter case, or a number with any spacing."""
    contact = unicodedata.normalize("NFKC", contact)
    return contact.casefold() if "@" in contact else re.sub(r"\D", "", contact)


def contact_spans(text: str) -> list[tuple[int, int]]:
    """Where `text` holds an e-mail address or a phone number."""
    return [*personal_data("email", text), *personal_data("phone", text)]


def contacts_in(text: str) -> list[str]:
    return [contact_key(text[start:end]) for start, end in contact_spans(text)]


def is_business_contact(key: str) -> bool:
    """Whether it is an address such as support@, or a free-call number."""
    return bool(_ROLE_ADDRESS.match(key) or _FREE_CALL.fullmatch(key))
