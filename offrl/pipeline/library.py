"""`offrl.run`, whose chats and reward may be objects of the caller's rather than files."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from offrl.core.storage.scratch import chat_scratch
from offrl.data.in_memory import write_chats
from offrl.pipeline.run import JobSource, run
from offrl.rewards.functions import naming


def run_with(job: JobSource, overrides: Sequence[str], data: Any, reward: Callable[..., Any] | None) -> dict[str, Any]:
    """Runs a job on the caller's objects. Stages are named by content, so the same chats resume a run."""
    changes = list(overrides)
    with ExitStack() as stack:
        if data is not None:
            folder = Path(stack.enter_context(chat_scratch()))
            write_chats(data, folder)
            changes.append(f"data.path={folder}")
        if reward is not None:
            changes.append(f"reward.kind={stack.enter_context(naming(reward))}")
        return run(job, changes)
