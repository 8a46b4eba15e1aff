"""Overlap between a reply and the gold reply, and variety among replies."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace

from nltk import PorterStemmer, PunktSentenceTokenizer, word_tokenize
from nltk.translate.meteor_score import single_meteor_score
from sacrebleu import BLEU

from offrl.data.text.words import spaced

_BLEU = BLEU(smooth_method="none", effective_order=False)
_STEMMER = SimpleNamespace(stem=lru_cache(1 << 16)(PorterStemmer().stem))
_NO_SYNONYMS = SimpleNamespace(synsets=lambda word: [])
"""WordNet is a separate download, and scores must not depend on whether a machine has it."""
_SENTENCES = PunktSentenceTokenizer()
"""NLTK's trained English model is a download too. Without it, only abbreviations are split differently."""


def bleu(candidate: str, gold: str) -> float:
    return float(_BLEU.corpus_score([spaced(candidate)], [[spaced(gold)]]).score / 100)


@lru_cache(1 << 16)
def _words(text: str) -> list[str]:
    """Splits text as `word_tokenize` does: sentences first, so that every full stop is a word of its own."""
    sentences = _SENTENCES.tokenize(spaced(text))
    return [word for sentence in sentences for word in word_tokenize(sentence, preserve_line=True)]


def meteor(candidate: str, gold: str) -> float:
    return float(single_meteor_score(_words(gold), _words(candidate), stemmer=_STEMMER, wordnet=_NO_SYNONYMS))


def diversity(replies: Sequence[str]) -> dict[str, float]:
    """The shares of replies and of word pairs that are distinct. Both fall as the test set grows."""
    words = [spaced(reply).lower().split() for reply in replies]
    pairs = [pair for reply in words for pair in itertools.pairwise(reply)]
    return {
        "distinct_replies": len(set(map(tuple, words))) / len(words),
        "distinct_bigrams": len(set(pairs)) / max(1, len(pairs)),
        "words": sum(map(len, words)) / len(words),
    }
