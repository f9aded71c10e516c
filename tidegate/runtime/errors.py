"""An error on any route, and OpenAI's shape for it."""

from collections.abc import Mapping

import orjson
from starlette.responses import Response

from tidegate.runtime.episode_ids import without_episode_ids

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    429: "rate_limit_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    # The OpenAI SDK would otherwise send a conflicting call twice more.
    409: {"x-should-retry": "false"},
    429: {"retry-after": "1"},
    503: {"retry-after": "1"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        message = without_episode_ids(message)
        super().__init__(status, message, param, code)
        self.status = status
        self.message = message
        self.param = param and without_episode_ids(param)
        self.code = code
        self.headers = dict(_HEADERS.get(status, {}))
        self.cause = message  # for the log, so it must quote nothing of a prompt

    def details(self) -> dict[str, str | None]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            # A message may quote half of a surrogate pair from a caller, which orjson refuses.
            "message": self.message.encode(errors="replace").decode(),
            "type": _TYPES.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }

    def body(self) -> bytes:
        return orjson.dumps({"error": self.details()})

    def response(self) -> Response:
        return json_response({"error": self.details()}, self.status, self.headers)


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")
