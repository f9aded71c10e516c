"""A trainer's HTTP calls to a gateway's control routes."""

from typing import Any

import httpx

from tidegate.runtime.keys import bearer


class FleetError(Exception):
    """A call failed. `status` is the gateway's, or None if it gave none."""

    def __init__(self, message: str, status: int | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ControlClient:
    """Each call returns the reply's JSON, or raises FleetError."""

    def __init__(self, url: str, admin_key: str | None) -> None:
        self._http = httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers=bearer(admin_key),
            # An update can take minutes, and the fleet has its own deadline for it.
            timeout=httpx.Timeout(30, read=None),
            trust_env=False,
        )
        self.url = self._http.base_url

    def get(self, path: str) -> dict[str, Any]:
        return self._call("GET", path)

    def post(self, path: str, body: object = None) -> dict[str, Any]:
        return self._call("POST", path, body)

    def close(self) -> None:
        self._http.close()

    def _call(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.HTTPError as error:
            raise FleetError(f"{path} got no answer: {error!r}") from error
        status = response.status_code
        try:
            content: dict[str, Any] = response.json()
            if response.is_error:
                refusal = content["error"]
                raise FleetError(refusal["message"], status, refusal["code"])
        except (ValueError, KeyError):
            raise FleetError(f"{path} answered {status}: {response.text[:200]}", status) from None
        return content
