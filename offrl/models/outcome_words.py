"""What the words of a whole chat say of its outcome. A value model's head learns only what they leave unexplained.

A language model's state at a reply holds little of what was said many turns before, and a few hundred outcomes are
too few to teach it to.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy import sparse
from scipy.sparse import linalg

from offrl.data.dialogue import ASSISTANT, USER, Candidate, Dialogue, Message
from offrl.data.text.words import words

_FILE = "words.safetensors"
_FEATURES = 1 << 18
_STRENGTHS = (1.0, 10.0, 100.0)
"""Values of the regression's C, among which the held-out folds choose."""
_SHORT = 0.1
"""The quantile of whole chats' lengths below which a chat counts as only begun, and says less."""
FOLDS = 5


def _terms(message: Message) -> list[str]:
    found = words(message.content) if message.role in (USER, ASSISTANT) else []
    return [f"{message.role} {' '.join(found[i : i + n])}" for n in (1, 2) for i in range(len(found) - n + 1)]


def _counts(dialogue: Dialogue, replies: Sequence[Candidate]) -> tuple[Any, Any]:
    """Hashed counts of the chat's terms, before each reply and after it. So the model stores no word."""
    from sklearn.feature_extraction import FeatureHasher

    hasher = FeatureHasher(_FEATURES, input_type="string", alternate_sign=False)
    is_earlier = np.arange(len(dialogue.messages)) < np.array([[reply.turn] for reply in replies])
    before = sparse.csr_matrix(is_earlier.astype(float)) @ hasher.transform(map(_terms, dialogue.messages))
    return before, before + hasher.transform(_terms(Message(ASSISTANT, reply.text)) for reply in replies)


def _weighted(counts: Any, idf: NDArray[Any]) -> Any:
    weighted = sparse.csr_matrix(counts, copy=True)
    weighted.data = (1 + np.log(weighted.data)) * idf[weighted.indices]
    return weighted


def _scaled(weighted: Any, least_norm: NDArray[Any]) -> Any:
    return sparse.diags(1 / np.maximum(linalg.norm(weighted, axis=1), least_norm)) @ weighted


def _regression(rows: Any, returns: NDArray[Any], strength: float) -> NDArray[Any]:
    """The coefficients and then the intercept. A return between 0 and 1 counts in part as each."""
    from sklearn.linear_model import LogisticRegression

    fitted = np.zeros(_FEATURES + 1)
    seen = np.unique(rows.indices)
    if len(seen) and np.ptp(returns):
        both = sparse.vstack([rows[:, seen]] * 2)
        shares = np.concatenate([returns, 1 - returns])
        model = LogisticRegression(C=strength, max_iter=1000).fit(both, np.repeat([1, 0], len(returns)), shares)
        fitted[seen] = model.coef_[0]
        fitted[-1] = model.intercept_[0]
    return fitted


@dataclass(frozen=True)
class OutcomeWords:
    """Logistic regressions on TF-IDF, of which each left out one fold of the conversations."""

    idf: NDArray[Any]
    least_norm: NDArray[Any]
    coefficients: NDArray[Any]
    """[folds, features + 1]"""

    @classmethod
    def fit(cls, rated: Sequence[tuple[Dialogue, dict[int, float], int]]) -> "OutcomeWords":
        """`rated` holds each dialogue, the return at each of its agent turns, and its fold.

        It learns from the last reply alone, since earlier ones, which say less of the outcome, only add noise.
        """
        if not rated:
            return cls(np.zeros(_FEATURES), np.ones(1), np.zeros((FOLDS, _FEATURES + 1)))
        last = [(dialogue, max(by_turn)) for dialogue, by_turn, _ in rated]
        counts = sparse.vstack([_counts(d, [Candidate(t, 0, d.messages[t].content)])[1] for d, t in last], "csr")
        returns = np.array([by_turn[max(by_turn)] for _, by_turn, _ in rated])
        folds = np.array([fold for *_, fold in rated])
        used_by = np.bincount(counts.indices, minlength=_FEATURES)
        idf = np.where(used_by, 1 + np.log((1 + len(rated)) / (1 + used_by)), 0)
        weighted = _weighted(counts, idf)
        least_norm = np.maximum(1, np.quantile(linalg.norm(weighted, axis=1), [_SHORT]))
        rows = _scaled(weighted, least_norm)

        def fitted(strength: float) -> NDArray[Any]:
            others = [folds != fold for fold in range(FOLDS)]
            return np.stack([_regression(rows[own], returns[own], strength) for own in others])

        def held_out_loss(coefficients: NDArray[Any]) -> float:
            logits = (rows @ coefficients[:, :-1].T + coefficients[:, -1])[range(len(folds)), folds]
            return float((np.logaddexp(0, logits) - returns * logits).sum())

        return cls(idf, least_norm, min(map(fitted, _STRENGTHS), key=held_out_loss))

    def logits(self, dialogue: Dialogue, replies: Sequence[Candidate], fold: int = 0) -> list[tuple[float, float]]:
        """The log-odds of a good outcome before and after each reply, by the regression that left `fold` out."""
        if not replies:
            return []
        own = self.coefficients[fold]
        rows = (_scaled(_weighted(counts, self.idf), self.least_norm) for counts in _counts(dialogue, replies))
        before, after = (each @ own[:-1] + own[-1] for each in rows)
        return list(zip(before.tolist(), after.tolist(), strict=True))

    def save(self, folder: Path) -> None:
        """Stores the mean of the regressions."""
        tensors = {
            "idf": self.idf,
            "least_norm": self.least_norm,
            "coefficients": self.coefficients.mean(0, keepdims=True),
        }
        save_file({name: values.astype(np.float32) for name, values in tensors.items()}, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> "OutcomeWords | None":
        """None for a value model that has only its head."""
        return cls(**load_file(folder / _FILE)) if (folder / _FILE).is_file() else None
