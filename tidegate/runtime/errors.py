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


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, param, code)
        self.status, self.message, self.param, self.code = status, message, param, code

    def body(self) -> bytes:
        kind = _TYPES.get(
            self.status, "server_error" if self.status >= 500 else "invalid_request_error"
        )
        # A message may quote a caller's lone surrogate, which is not JSON.
        message = self.message.encode(errors="replace").decode()
        return orjson.dumps(
            {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
        )

    def response(self) -> Response:
        headers = {
            401: {"www-authenticate": "Bearer"},
            409: {"x-should-retry": "false"},
            503: {"retry-after": "1"},
        }
        return Response(self.body(), self.status, headers.get(self.status), "application/json")


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(orjson.dumps(content), status, headers, "application/json")
