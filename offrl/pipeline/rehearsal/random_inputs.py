"""Models with random weights and dialogues of random tokens, for timing without a download."""

import random
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from offrl.models.hardware import CPU
from offrl.models.language_model import LanguageModel
from offrl.models.metadata import ModelMetadata
from offrl.models.tokens.packing import SampleGroup
from offrl.models.tokens.prompt_format import PromptFormat
from offrl.models.tokens.tree import Ids, Sample
from offrl.training.objective import Loss, LossInputs, Objective

PROMPT_FORMAT = PromptFormat(max_new_tokens=16)
"""Random weights never end a reply, so every one is about as long as a real one."""
_MARKER_ROWS = 16


class Likelihood(Objective):
    """Supervised training on given samples, with no job behind it."""

    def loss(self, inputs: LossInputs) -> Loss:
        return Loss(-inputs.predictions.logprobs)


def random_encoder(config: Any, path: Path, loader: Any = transformers.AutoModel) -> Path:
    """Saves a model whose words are the numbers of its tokens."""
    transformers.logging.disable_progress_bar()
    words = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size - _MARKER_ROWS)}, "3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.RobertaProcessing(("2", 2), ("0", 0))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="1").save_pretrained(path)
    loader.from_config(config).save_pretrained(path)
    return path


def random_policy(config: Any, folder: Path, prompt_format: PromptFormat = PROMPT_FORMAT) -> Path:
    """Saves a language model as a job would, and returns its path."""
    raw = random_encoder(config, folder / "raw", transformers.AutoModelForCausalLM)
    LanguageModel.load(raw, prompt_format, CPU).save(folder / "model")
    ModelMetadata("tf", prompt_format).write(folder / "model")
    return folder / "model"


def random_dialogues(count: int, vocabulary: int, turns: int = 9) -> list[list[SampleGroup]]:
    """Dialogues shaped like ABCD: twelve-token messages, and a gold reply with five beams that open alike."""
    draw = random.Random(0)

    def text(least: int, most: int) -> Ids:
        return tuple(draw.randrange(4, vocabulary - _MARKER_ROWS) for _ in range(draw.randint(least, most)))

    def dialogue() -> list[SampleGroup]:
        context: Ids = ()
        groups = []
        for _ in range(turns):
            context += text(4, 20)
            gold = text(4, 20)
            opening = text(2, 8)
            groups.append([Sample(context, gold), *(Sample(context, opening + text(2, 12)) for _ in range(5))])
            context += gold
        return groups

    return [dialogue() for _ in range(count)]


def text_pairs(dialogues: list[list[SampleGroup]]) -> list[tuple[str, str]]:
    """Each beam with its gold reply, in the words of `random_encoder`."""
    turns = [[" ".join(map(str, sample.reply)) for sample in turn] for turns in dialogues for turn in turns]
    return [(text, gold) for gold, *beams in turns for text in beams]
