"""What can be wrong with a caller's text."""


class TextError(Exception):
    """Input that can't become a prompt. `param` is the field at fault, unless it's the main one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class TooLong(TextError):
    def __init__(self, limit: int) -> None:
        super().__init__(f"The prompt is longer than the maximum context length of {limit} tokens.")
        self.limit = limit
