"""The failures that end a command with a message, and their exit codes."""


class CommandError(Exception):
    """Ends a command with its exit code. It has no message if the cause is printed already."""

    exit_code: int


class UsageError(CommandError):
    """Wrong usage or input."""

    exit_code = 2


class ScriptError(CommandError):
    """The training script failed."""

    exit_code = 3
