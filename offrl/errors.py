"""The error that users see."""


class UserError(Exception):
    """A fault that the user can fix. The command line prints its message and exits with status 2."""


class PackTooBig(UserError):
    """Training ran out of memory, and must resume from its checkpoint. Its arguments are a message and a budget."""

    def __str__(self) -> str:
        return str(self.args[0])


class Unavailable(UserError):
    """A metric cannot run, and the job goes on without it. Its arguments are the reason and the metric."""

    def __str__(self) -> str:
        return str(self.args[0])


class WorkerError(Exception):
    """A worker crashed. Its message names the node and holds the worker's traceback. The exit status is 1."""


def storage_fault(error: OSError) -> UserError:
    return UserError(f"{str(error).rstrip('. ')}. Finished work is kept, and the same command resumes it.")
