"""What can be wrong with a caller's text."""


class TextError(Exception):
    """Input that can't become a prompt. `param` is the field at fault, unless it's the main one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class TooLong(TextError):
    """`length` is in tokens. A text that is far too long isn't counted to its end."""

    def __init__(self, limit: int, length: str | None = None) -> None:
        super().__init__(f"The prompt is longer than the maximum context length of {limit} tokens.")
        self.limit = limit
        self.length = length or f"at least {limit + 1}"
