"""Errors whose message is meant for the user: one line, with the cause and the fix."""


class ModelError(Exception):
    """The model cannot be found, read or run."""


class PromptError(Exception):
    """One prompt cannot be run. Others are not affected."""

    def __init__(self, message: str, code: str = "invalid_prompt") -> None:
        super().__init__(message)
        self.code = code
