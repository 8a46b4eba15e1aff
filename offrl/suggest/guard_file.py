"""The guard that is stored with a model, and the bank replies that it rules out."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from offrl.core.errors import UserError
from offrl.core.storage.folder import Folder
from offrl.core.storage.run_file import RunFile
from offrl.core.storage.stage import RUN, read_versioned, write_versioned
from offrl.data.dialogue import Dialogue
from offrl.data.guard_learning import MOST_DIALOGUES, learn_guard
from offrl.data.shards import read_dialogues
from offrl.data.text.contacts import contacts_in, is_business_contact
from offrl.data.text.guard import Guard
from offrl.data.text.words import words_in
from offrl.models.metadata import CLICK_BANK, GUARD, SUGGESTIONS

FILE = "guard.json"


def write_guard(guard: Guard, folder: Folder) -> None:
    words = {"ordinary": sorted(guard.ordinary or ()), "common": sorted(guard.common or ())}
    write_versioned(folder, FILE, {"allowed": list(guard.allowed), "language": guard.language, **words})


def _guard_of(saved: dict[str, Any], common: frozenset[str]) -> Guard:
    return Guard(saved["allowed"], frozenset(saved["ordinary"]), saved["language"], common)


def read_guard(folder: Folder) -> Guard:
    saved = read_versioned(folder, FILE)
    return _guard_of(saved, frozenset(saved["common"]))


def training_dialogues(run: Folder) -> Iterable[Dialogue]:
    """A run's training dialogues. While its job is unfinished, all that it holds, each once."""
    usage = RunFile.read(run).usage
    folder = run / "dialogues"
    shards = [name for name in (usage.train if usage else folder.sizes()) if name.endswith(".parquet")]
    dialogues = (each for name in shards if folder.has(name) for each in read_dialogues(folder, name))
    return {(each.id, len(each.messages)): each for each in islice(dialogues, MOST_DIALOGUES)}.values()


def stored_guard(model: Folder) -> Guard | None:
    """A model's guard. In format 1 it lies in the index, or is learnt from the run that the model is still in."""
    if (model / GUARD).has(FILE):
        return read_guard(model / GUARD)
    saved = read_versioned(model / SUGGESTIONS, "bank.json") if (model / SUGGESTIONS).has("bank.json") else {}
    if "ordinary" in saved:
        # It was counted by dialogue, so an address there may be one returning customer's.
        saved["allowed"] = [each for each in saved["allowed"] if all(map(is_business_contact, contacts_in(each)))]
        texts = [*saved["ordinary"], *saved["replies"], *saved["allowed"]]
        texts += read_versioned(model, CLICK_BANK)["replies"] if model.has(CLICK_BANK) else []
        return _guard_of(saved, frozenset().union(*map(words_in, texts)))
    run = Folder(model.uri.rsplit("/", 2)[0])
    dialogues = list(training_dialogues(run)) if model.uri.rsplit("/", 2)[1] == "models" and run.has(RUN) else []
    return learn_guard(dialogues) if dialogues else None


def required_guard(model: Folder) -> Guard:
    guard = stored_guard(model)
    if guard is None:
        raise UserError(
            f"{model} has no guard, so it could show one customer's details to another. Run its job again, which "
            "trains nothing twice, and take the model from the run's `models` folder. To go without, set facts to keep."
        )
    return guard


def remove_private_replies(model: Folder, guard: Guard) -> bool:
    """Empties each reply of a click bank that is not for everyone. Returns whether there were any."""
    if not model.has(CLICK_BANK):
        return False
    saved = read_versioned(model, CLICK_BANK)
    check = replace(guard, facts="blank").for_chat([])
    replies = ["" if check.blanked(text)[1] else text for text in saved["replies"]]
    if replies != saved["replies"]:
        write_versioned(model, CLICK_BANK, saved | {"replies": replies})
    return replies != saved["replies"]
