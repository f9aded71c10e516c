"""The HTTP status of each way in which a call on a fleet can fail."""

from readiness import refusals
from tidegate.runtime.errors import ApiError

_BY_KIND: dict[type[refusals.ControlError], int] = {
    refusals.Impossible: 400,
    refusals.UnknownWorker: 404,
    refusals.UnknownAdapter: 404,
    refusals.Conflict: 409,
    refusals.Incomplete: 500,
    refusals.Unavailable: 503,
}
_BY_RESULT: dict[str | None, int] = {"rejected": 400, "not_found": 404, "failed": 500}


def status_of(error: refusals.ControlError) -> int:
    if isinstance(error, refusals.NotCommitted):
        return _BY_RESULT.get(error.code, 409)
    return _BY_KIND[type(error)]


def as_api_error(error: refusals.ControlError) -> ApiError:
    return ApiError(status_of(error), error.message, code=error.code)
