"""What completion saves at each level of `sure`: python -m benchmarks.completion MODEL DATA [DIALOGUES [SURE...]]"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np

from offrl.core.config.data import Reading
from offrl.core.storage.folder import Folder
from offrl.data.dialogue import Example
from offrl.data.formats.names import Reader
from offrl.data.reading import read_corpus
from offrl.data.splits import cleaned
from offrl.evaluation.metrics.keystrokes import replay_typing
from offrl.evaluation.metrics.usefulness import TYPING_MEASURES
from offrl.models.hardware import Hardware, tune_process
from offrl.models.metadata import ModelMetadata
from offrl.suggest.guard_file import required_guard
from offrl.suggest.pipeline import SuggestionPipeline
from offrl.suggest.request import READING

if __name__ == "__main__":
    model, data, count = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]) if sys.argv[3:] else 40
    tune_process(1)
    reader, cleaning = Reader(Reading()), ModelMetadata.read(model).cleaning
    examples = [Example(cleaned(d, cleaning, reader.counts), ()) for _, d in islice(read_corpus(data, reader), count)]
    pipeline = SuggestionPipeline(model, None, required_guard(Folder.at(model)), Hardware.detect())
    for sure in map(float, sys.argv[4:] or (0.2, 0.3, 0.4, 0.5)):
        turns = [turn for example in replay_typing(pipeline, examples, sure) for (turn,) in example.generated()]
        characters, saved, offers, taken = np.sum([[t.measures[name] for name in TYPING_MEASURES] for t in turns], 0)
        print(
            f"sure {sure}: {saved / characters:.1%} of keystrokes saved on {len(turns)} turns, "
            f"{(saved - READING * offers) / characters:.1%} after reading; {taken / offers:.1%} of offers were right",
            flush=True,
        )
