"""The errors that users see."""


class UserError(Exception):
    """A fault that the user can fix. The command line prints its message and exits with status 2."""


class PackTooBig(Exception):
    """Training ran out of memory, and must resume from its checkpoint with packs of `pack_tokens`."""

    def __init__(self, pack_tokens: int) -> None:
        super().__init__(pack_tokens)
        self.pack_tokens = pack_tokens

    def __str__(self) -> str:
        return f"Out of memory, so packs are cut to {self.pack_tokens:,} tokens (compute.pack_tokens)"


class MetricUnavailable(Exception):
    """An optional metric cannot run, and the job goes on without it."""

    def __init__(self, metric: str, reason: str) -> None:
        super().__init__(metric, reason)
        self.metric = metric
        self.reason = reason


class WorkerError(Exception):
    """A worker crashed. Its message names the node and holds the worker's traceback. The exit status is 1."""


def storage_fault(error: OSError) -> UserError:
    return UserError(f"{str(error).rstrip('. ')}. Finished work is kept, and the same command resumes it.")
