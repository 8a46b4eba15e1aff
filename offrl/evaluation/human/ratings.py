"""Reading raters' sheets back: means, paired tests, agreement, and how well a click matches their ratings."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from offrl.core.config.labels import BASE
from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.stage import read_versioned
from offrl.data.files import sources
from offrl.data.formats.json_files import Record
from offrl.data.formats.names import Reader, identifier, plain
from offrl.data.formats.scores import is_empty
from offrl.data.formats.table_files import NoHeader, delimited_records, xlsx_records
from offrl.evaluation.human.sheets import KEY, SCALES
from offrl.evaluation.statistics import Bootstrap, Values, with_holm
from offrl.evaluation.table import Cell, Table, estimate, number

_RESAMPLES = 10_000
_SAME = 2.5
"""A mean similarity above this says that a reply means what the agent's did."""
_FOLDS = 5
_SKIPPED = ("na", "skip", "skipped")
Ratings = dict[tuple[str, str], int]
"""By item and scale."""


def _column(names: Sequence[Any], wanted: str) -> list[Any]:
    return [name for name in names if re.fullmatch(rf"{wanted}\d*(to\d)?", plain(str(name)))]


def _is_header(names: Sequence[Any]) -> bool:
    return all(len(_column(names, wanted)) == 1 for wanted in ("item", *SCALES))


def _rows(place: str, reader: Reader) -> Iterator[Record]:
    for source in (source for source in sources(place) if source.suffix in (".xlsx", ".csv", ".tsv", ".txt")):
        try:
            yield from (xlsx_records if source.suffix == ".xlsx" else delimited_records)(source, _is_header, reader)
        except NoHeader as error:
            raise UserError(f"{source.uri} needs one column each called Item, Similarity and Relevance.") from error


def _rating(cell: Any, where: str) -> int | None:
    """Parses a rating such as 3, 3.0, 3/3 or "3 - the same". A doubt, such as "2 or 3", is refused."""
    text = identifier(cell)
    if is_empty(text) or plain(text) in _SKIPPED:
        return None
    if match := re.fullmatch(r"([123])(?:\s*/\s*3)?(?:\b\D*)?", text):
        return int(match[1])
    raise UserError(f"{where}: the rating {text!r:.40} is not 1, 2 or 3. Correct it, or leave the cell empty.")


def read_ratings(place: str, items: dict[str, Any], reader: Reader) -> Ratings:
    found: dict[tuple[str, str], tuple[int, str]] = {}
    for where, _, row, *_ in _rows(place, reader):
        item, *cells = (row[_column(list(row), wanted)[0]] for wanted in ("item", *SCALES))
        item = identifier(item).lower()
        if not item:
            reader.counts["rows with no item skipped"] += 1
            continue
        if item not in items:
            raise UserError(f"{where}: the item {item!r:.40} is not in {KEY}. It may be from another set of sheets.")
        for scale, cell in zip(SCALES, cells, strict=True):
            rating = _rating(cell, where)
            if rating and found.setdefault((item, scale), (rating, where))[0] != rating:
                raise UserError(f"{where} and {found[item, scale][1]} rate the same item differently. Keep one copy.")
    if not found:
        raise UserError(f"No sheet in {place} has a rating yet.")
    return {key: rating for key, (rating, _) in found.items()}


def _agreement(replies: Sequence[list[int]]) -> dict[str, Any]:
    from sklearn.metrics import cohen_kappa_score

    first, second = np.array([pair for given in replies for pair in permutations(given, 2)]).reshape(-1, 2).T
    kappa = cohen_kappa_score(first, second, labels=[1, 2, 3], weights="quadratic") if len(set(first)) > 1 else None
    return {"pairs": len(first) // 2, "exact": float(np.mean(first == second)) if len(first) else None, "kappa": kappa}


def _best_cut(scores: Values, same: Any, near: float) -> float:
    """The threshold that matches most ratings. Ties go to the nearest to `near`."""
    cuts = np.arange(0, 1, 0.01).round(2)
    return float(cuts[np.lexsort((abs(cuts - near), ((scores > cuts[:, None]) != same).sum(1)))[0]])


def _threshold(scores: Values, same: Any, owners: list[int], current: float) -> dict[str, Any]:
    """Compares clicks with ratings, and names a better threshold only if it wins under cross-validation."""
    folds = np.unique(owners, return_inverse=True)[1] % _FOLDS
    held_out = np.zeros(len(scores))
    for inside in (folds == fold for fold in range(_FOLDS)):
        held_out[inside] = (scores[inside] > _best_cut(scores[~inside], same[~inside], current)) == same[inside]
    bootstrap = Bootstrap(owners, _RESAMPLES, 0)
    clicks = scores > current
    matches = (clicks == same).astype(float)
    gain = bootstrap.differences({"": held_out}, {"": matches})[""]
    shares = {"precision": np.where(clicks, same, np.nan), "recall": np.where(same, clicks, np.nan)}
    better = _best_cut(scores, same, current) if gain["low"] > 0 else None
    return {"current": current, **bootstrap.intervals({"matches": matches, **shares}), "better": better, "gain": gain}


def summarise_ratings(folder: str, reader: Reader) -> dict[str, Any]:
    if not Folder.at(folder).is_folder() or not Folder.at(folder).has(KEY):
        raise UserError(f"{folder} has no {KEY}. Put the returned sheets in the folder that `offrl sheets` wrote.")
    key = read_versioned(Folder.at(folder), KEY)
    items = key["items"]
    labels = key["labels"]
    ratings = read_ratings(folder, items, reader)
    owner = {item["turn"]: item["dialogue"] for item in items.values()}
    bootstrap = Bootstrap(list(owner.values()), _RESAMPLES, 0)
    found: dict[str, Any] = {"ratings": len(ratings), "unrated": len(SCALES) * len(items) - len(ratings)}
    for scale in SCALES:
        replies = defaultdict[tuple[int, tuple[str, ...]], list[int]](list)
        scores = {}
        for name, item in ((name, item) for name, item in items.items() if (name, scale) in ratings):
            replies[item["turn"], tuple(item["labels"])].append(ratings[name, scale])
            scores[item["turn"], tuple(item["labels"])] = item["bertscore"]
        means = {(turn, label): np.mean(given) for (turn, wrote), given in replies.items() for label in wrote}
        columns = {label: np.array([means.get((turn, label), np.nan) for turn in owner]) for label in labels}
        gaps = with_holm(bootstrap.differences(columns, {label: columns[BASE] for label in labels if label != BASE}))
        agreement = _agreement(list(replies.values()))
        found[scale] = {"methods": bootstrap.intervals(columns), "differences": gaps, "agreement": agreement}
        if scale == "similarity" and replies:
            same = np.array([np.mean(given) > _SAME for given in replies.values()])
            owners = [owner[t] for t, _ in replies]
            found["threshold"] = _threshold(np.array(list(scores.values())), same, owners, key["threshold"])
    return found


def rating_tables(found: dict[str, Any]) -> list[Table]:
    tables = []
    for scale in SCALES:
        each = found[scale]
        rows = list[list[Cell]]()
        for label, value in each["methods"].items():
            gap = each["differences"].get(label, {})
            tests = (number(gap.get(name), ".2g") for name in ("holm_p", "t_test_p"))
            rows.append([label, estimate(value), estimate(gap, "+"), *tests])
        pairs, exact, kappa = each["agreement"].values()
        agreed = "no reply was rated twice"
        if pairs:
            agreed = f"raters agree on {exact:.0%} of {pairs} pairs, kappa {number(kappa, '.2f') or 'undefined'}"
        title = f"{scale.title()}, from 1 to 3; {agreed}"
        tables.append(Table(scale, title, ["", "Mean", f"Difference from {BASE}", "Holm's p", "t-test p"], rows))
    if cut := found.get("threshold"):
        better = "none is clearly better" if cut["better"] is None else f"{cut['better']:g} matches better"
        title = f"A click at the threshold {cut['current']:g}, against a similarity of 3; {better}"
        row = [estimate(cut.get(name)) for name in ("matches", "precision", "recall")]
        tables.append(Table("threshold", title, ["Matches", "Precision", "Recall"], [row]))
    return tables
