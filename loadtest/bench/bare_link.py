"""The least that a gateway could do on a link, for timing a worker by itself."""

import asyncio
import time
from dataclasses import dataclass

import orjson

from tidegate.protocol.wire import VERSION, VERSION_HEADER

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class BareLink:
    messages: Streams
    commands: Streams

    @classmethod
    async def open(cls, port: int) -> "BareLink":
        messages = await asyncio.open_connection("127.0.0.1", port)
        commands = await asyncio.open_connection("127.0.0.1", port)
        path = f"/links/{time.time_ns()}"
        reader, writer = messages
        writer.write(_head(path, f"{VERSION_HEADER}: {VERSION}"))
        await reader.readuntil(b'"beat"')
        _, writer = commands
        writer.write(_head(f"{path}/upload", "transfer-encoding: chunked"))
        return cls(messages, commands)

    async def seconds_to_first_token(self, key: int) -> float:
        reader, _ = self.messages
        _, writer = self.commands
        body = orjson.dumps(_submit_body(key))
        call = b"%x\r\n%b\n\r\n" % (len(body) + 1, body)
        began = time.perf_counter()
        writer.write(call)
        await reader.readuntil(b'"step"')
        return time.perf_counter() - began

    def close(self) -> None:
        for _, writer in (self.messages, self.commands):
            writer.close()


def _head(path: str, header: str) -> bytes:
    return f"POST {path} HTTP/1.1\r\nhost: bench\r\n{header}\r\n\r\n".encode()


def _submit_body(key: int) -> dict[str, object]:
    """A command that asks for one token.

    The worker may be a baseline's, which refuses any field that it doesn't know. So the body is
    written out here, and doesn't follow this checkout's dataclasses.
    """
    sampling: dict[str, object] = {
        "max_tokens": 1,
        "seed": 0,
        "temperature": 1.0,
        "top_k": 0,
        "top_p": 1.0,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "logit_bias": [],
        "min_tokens": 0,
        "stop_token_ids": [],
        "logprobs": None,
        "prompt_logprobs": None,
        "grammar": None,
    }
    submit = {
        "key": key,
        "prompts": [[5, 6, 7, 8, 9]],
        "choices": [{"key": key, "prompt": 0, "choice": 0, "output": []}],
        "sampling": sampling,
        "priority": 0,
        "cache_salt": "",
        "continuation": False,
        "generation": 0,
        "marks": [],
        "handoff": None,
    }
    return {"number": key, "intent": None, "commands": [["submit", submit]]}
