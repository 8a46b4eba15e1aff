"""The labels that offrl gives to the rows of a report."""

BASE = "tf"
TFIDF = "tfidf"
BASELINES = ("commonest", TFIDF)
WORDS = "words"
NGRAM = "ngram"
VALUE = "value"
"""These three are reserved only in a job that has them."""
SELECTOR = "selector"
TRACKER = "tracker"
REAL_DIALOGUES = "gold"
EMPTY_STATE = "empty"
"""These two label rows of the tracker's results."""
