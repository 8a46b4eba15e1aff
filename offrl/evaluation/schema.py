"""The keys of results.json. docs/reference/python.md says what each holds."""

from typing import Any, TypedDict

Interval = dict[str, float]
"""`mean`, `low` and `high`; a difference adds its p-values."""
ByMetric = dict[str, Interval]


class Verdict(TypedDict):
    """Which method won, if any did."""

    metric: str
    reference: str
    winner: str | None
    beat_tf: list[str]
    text: str


class Results(TypedDict, total=False):
    """What a run found. Which keys it has depends on the job. Most are mappings by label."""

    format: int
    verdict: Verdict
    warnings: list[str]
    methods: dict[str, ByMetric]
    differences: dict[str, ByMetric]
    main: dict[str, Interval]
    tests: dict[str, Interval]
    pairs: dict[str, dict[str, Interval]]
    rankers: dict[str, ByMetric]
    ranker_differences: dict[str, ByMetric]
    seeds: dict[str, Any]
    diversity: dict[str, dict[str, float]]
    empty_replies: dict[str, int]
    strict: dict[str, Any]
    histograms: dict[str, Any]
    slices: dict[str, list[dict[str, Any]]]
    selector: dict[str, Any]
    suggestions: dict[str, Any]
    leaks: dict[str, dict[str, int]]
    macros: dict[str, Any]
    typing: dict[str, Any]
    outcomes: dict[str, Any]
    replay: dict[str, Any]
    usefulness: dict[str, Any]
    tracking: dict[str, Any]
    sweep: dict[str, Any]
    search: dict[str, Any]
    dev: dict[str, Any]
    samples: dict[str, list[dict[str, Any]]]
    lengths: dict[str, Any]
    cost: dict[str, dict[str, float]]
    counts: dict[str, int]
    missing: dict[str, str]
    training: dict[str, list[dict[str, float]]]
    seconds: dict[str, float]
    setup: dict[str, Any]
    runs: dict[str, dict[str, Any]]
