"""The error that users see."""


class UserError(Exception):
    """A fault that the user can fix. The command line prints its message and exits with status 2."""
