"""Finds e-mail addresses, card numbers and phone numbers in a text."""

import re
import unicodedata
from collections.abc import Iterator

import regex

from offrl.data.text.words import SPACED_LETTER

PERSONAL = ("email", "card", "phone")
_EMAIL = regex.compile(
    rf"(?V1)(?<![{SPACED_LETTER}.+\-]){SPACED_LETTER}[{SPACED_LETTER}.+'\-]{{0,63}}"
    rf"@(?:[{SPACED_LETTER}\-]{{1,63}}\.){{1,8}}[{SPACED_LETTER}--\d]{{2,24}}"
)
_GAP = r" \xa0\u2009\u202f.\u2010-\u2015\-"
# Inside a lookahead, so that a number just before a card does not hide it. The longer groupings come first.
_CARDS = [
    re.compile(rf"(?<!\d)(?=[2-6２-６])(?=({shape.replace(' ', f'[{_GAP}]{{1,3}}')})(?!\d))")
    for shape in (r"\d{4} \d{4} \d{4} \d{4} \d{3}", r"\d{13,19}|\d{4} \d{4} \d{4} \d{3,4}|\d{4} \d{6} \d{4,5}")
]
_NO_PHONE = (
    r"\d{4}(?:-\d\d-|\.\d\d\.|/\d\d/)\d\d|\d\d?(?:-\d\d?-|\.\d\d?\.|/\d\d?/)(?:19|20)?\d\d"  # dates
    r"|\d{1,3}(?:\.\d{3})+|\d+[.:]\d\d|\d{3}-\d{7}-\d{7}"  # amounts, times, and a marketplace's orders
)
_ENDS_A_NUMBER = r"\. | 24/7| \(?\d\d?(?::\d\d)? ?[ap]m"
_DIGIT_GROUPS = re.compile(
    rf"(?<![\dA-Za-z$€£¥_=])(?<![A-Z]-|\w/|\d[.:])(?:(?:{_NO_PHONE})(?![-./]?\d)"
    rf"|(\(?\+?\d(?:(?!{_ENDS_A_NUMBER})[{_GAP}()/]{{0,3}}\d){{7,30}})(?!\d))"
)
_PHONE_SHAPE = re.compile(rf"\(?\+|\(?\d{{3}}\)?[{_GAP}]\d{{3}}[{_GAP}]\d{{4}}$")
_PHONE_WORD = re.compile(r"(?i)phone|mobile|\bcell|\bcall\b|\btel|handy|电话|手机")
_ANOTHER_KIND = re.compile(
    r"(?i)(?:\b(?:order|id|account|invoice|tracking|ref|reference|ticket|serial|zip|pedido|commande)s?\b|(?<!\w)#"
    r"|(?:bestell|auftrags|rechnungs|kunden|sendungs)\w*|订单|单号|编号)"
    r"(?:\s+(?:numbers?|no\.?|is|was|are|ist|lautet|\d+,?|and))*[\s:：#是为]*$"
)
_ROLE_ADDRESS = re.compile(
    r"(?:(?:customer|kunden)[._-]?)?(?:support|service|help|helpdesk|hilfe|returns|billing|contact|kontakt|soporte"
    r"|kefu|info|care|team|sales|orders|hello|privacy|office|refunds|feedback)(?:[._-]\w\w)?@"
)
_FREE_CALL = re.compile(r"(?:1|0|00\d\d|\d\d)??(8(?:00|88|77|66|55|44|33)\d{7}|80[08]\d{6,7}|400\d{7})")
_LOCAL_DIGITS = 9


def _digits(number: str) -> str:
    return re.sub(r"\D", "", unicodedata.normalize("NFKC", number))


def _phones_anywhere(text: str) -> Iterator[tuple[int, int]]:
    """Runs of nine or more digits, unless they read as a date, an amount, or the number of something else."""
    for match in _DIGIT_GROUPS.finditer(text):
        number = match[1] or ""
        before = text[max(0, match.start() - 40) : match.start()]
        is_long_enough = len(_digits(number)) >= _LOCAL_DIGITS and not (number.isdigit() and len(number) > 14)
        is_another_kind = _ANOTHER_KIND.search(before) and not _PHONE_WORD.search(before)
        if _PHONE_SHAPE.match(number) or (is_long_enough and not is_another_kind):
            yield match.span()


def _cards(text: str) -> list[tuple[int, int]]:
    from stdnum import luhn

    ends: dict[int, int] = {}
    for match in (match for pattern in _CARDS for match in pattern.finditer(text)):
        if luhn.is_valid(_digits(match[1])):
            ends.setdefault(*match.span(1))
    return sorted(ends.items())


def personal_data(kind: str, text: str, region: str | None = None) -> Iterator[tuple[int, int]]:
    """Where `text` holds an e-mail address, a card number that passes its checksum, or a phone number.

    With a `region`, a phone number must be valid when dialled from there.
    """
    if kind == "email":
        yield from (match.span() for match in _EMAIL.finditer(text if "@" in text else ""))
    elif kind == "card":
        yield from _cards(text)
    elif region is None:
        yield from _phones_anywhere(text)
    elif sum(map(str.isdigit, text)) > 5:
        from phonenumbers import Leniency, PhoneNumberMatcher

        yield from ((found.start, found.end) for found in PhoneNumberMatcher(text, region, Leniency.VALID))


def contact_key(contact: str) -> str:
    """One spelling for an address in any letter case, or a number with any spacing and any country's prefix."""
    if "@" in contact:
        return unicodedata.normalize("NFKC", contact).casefold()
    free = _FREE_CALL.fullmatch(_digits(contact))
    return free[1] if free else _digits(contact)[-_LOCAL_DIGITS:]


def contact_spans(text: str) -> list[tuple[int, int]]:
    """Where `text` holds an e-mail address or a phone number."""
    return [*personal_data("email", text), *personal_data("phone", text)]


def contacts_in(text: str) -> list[str]:
    return [contact_key(text[start:end]) for start, end in contact_spans(text)]


def is_business_contact(key: str) -> bool:
    """Whether it is an address such as support@, or a free-call number."""
    return bool(_ROLE_ADDRESS.match(key) or _FREE_CALL.fullmatch(key))
