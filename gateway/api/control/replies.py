"""What the replies of control calls share."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from readiness.changes import Refused
from tidegate.runtime.errors import ApiError, json_response

Json = dict[str, object]


def commit_reply(version: str) -> Json:
    """A base model has other end tokens than the fleet, so its caller is told whose apply."""
    return {"weight_version": version, "kept": ["chat_template", "end_tokens", "sampling_defaults"]}


def with_success(
    call: Callable[[Request], Awaitable[Json]],
) -> Callable[[Request], Awaitable[Response]]:
    """SGLang's replies say whether they succeeded, and so do its errors."""

    async def handler(request: Request) -> Response:
        try:
            return json_response({"success": True, **await call(request)})
        except Refused as refusal:
            raise _Failure(refusal.status, refusal.message, code=refusal.code) from None
        except ApiError as error:
            raise _Failure(error.status, error.message, error.param, error.code) from None

    return handler


class _Failure(ApiError):
    def response(self) -> Response:
        details = self.details()
        body = {"success": False, "message": details["message"], "error": details}
        return json_response(body, self.status, self.headers)
