"""Why a call on a fleet didn't succeed. The gateway's routes give each kind its status."""


class ControlError(Exception):
    """`message` is for a person, and `code` for a program that can act on it."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class Conflict(ControlError):
    """The fleet's present state doesn't allow the change, or another has taken its place."""


class Impossible(ControlError):
    """These workers can't do what was asked, however often it is repeated."""


class UnknownWorker(ControlError):
    """The call names a worker that is no member."""


class UnknownAdapter(ControlError):
    """The call names an adapter that the fleet doesn't have."""


class Unavailable(ControlError):
    """Redis or the workers are missing, so the same call may succeed later."""


class Incomplete(ControlError):
    """The change is recorded, but a worker or the state file has failed to follow it."""


class NotCommitted(ControlError):
    """An update, a preparation or a load was recorded, and has ended. `code` says how."""
