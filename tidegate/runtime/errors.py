"""The one shape of an error on every route."""

from collections.abc import Mapping

import orjson
from starlette.responses import Response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    # The OpenAI SDK would otherwise send a conflicting call twice more.
    409: {"x-should-retry": "false"},
    503: {"retry-after": "1"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    def body(self) -> bytes:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            # A message may quote half of a surrogate pair from a caller, which orjson refuses.
            "message": self.message.encode(errors="replace").decode(),
            "type": _TYPES.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }
        return orjson.dumps({"error": error})

    def response(self) -> Response:
        headers = _HEADERS.get(self.status)
        return Response(self.body(), self.status, headers, media_type="application/json")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, media_type="application/json")
