"""The admin key. TRL can send one only in its URL, and it logs and saves the URL of its config."""

import os
from typing import Any

import httpx

_VARIABLE = "TIDEGATE_ADMIN_KEY"
# By URL without a key. A config may go on to a second trainer.
_urls_with_keys: dict[str, str] = {}


def with_key(url: str) -> str:
    parsed = httpx.URL(url)
    if parsed.password:
        return url
    if url in _urls_with_keys:
        return _urls_with_keys[url]
    key = os.environ.get(_VARIABLE, "").strip()
    return str(parsed.copy_with(username="trl", password=key)) if key else url


def take_key_out_of(config: Any) -> None:
    url = config.vllm_server_base_url
    if url and httpx.URL(url).password:
        config.vllm_server_base_url = str(httpx.URL(url).copy_with(userinfo=b""))
        _urls_with_keys[config.vllm_server_base_url] = url
