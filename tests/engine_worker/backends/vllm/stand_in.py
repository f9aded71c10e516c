"""Stands in for vLLM 0.32 where it isn't installed: its routes, replies and quirks, with no model.

A token is a function of every tensor and of the sequence so far. Like vLLM, it loads whatever it is
given, names the weights only in a stream's last chunk, and aborts a request whose connection
closes. vLLM lacks `GET /transfers`, which lists the transfer calls that it has had, `GET /seen`,
which has its grammars and counts its reloads, and `GET /asleep`, which lists the memory that it has
given back.
"""

import argparse
import asyncio
import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import orjson
import uvloop
import xxhash
from safetensors.numpy import load_file

MAX_LOGPROBS = 20
_TOKENS = range(68, 94)  # lower-case letters


@dataclass(eq=False)
class Request:
    writer: asyncio.StreamWriter
    tokens: list
    params: dict
    usage: bool
    cached: int
    versions: list = field(default_factory=list)  # one for each token of the output
    kv_salt: int | None = None  # of the weights that computed its prompt

    def send(self, event):
        line = b"data: %b\n\n" % (event if isinstance(event, bytes) else orjson.dumps(event))
        if not self.writer.is_closing():
            self.writer.write(b"%x\r\n%b\r\n" % (len(line), line))

    def end(self):
        self.send(b"[DONE]")
        if not self.writer.is_closing():
            self.writer.write(b"0\r\n\r\n")


def _error(message, code):
    return {"error": {"message": message, "type": "Error", "param": None, "code": code}}


class StandIn:
    def __init__(self, flags):
        self.flags, self.version, self.paused = flags, "default", False
        self.requests, self.cache, self.tensors = {}, set(), {}
        self.transfers, self.updating = [], False
        self.asleep = set()  # of vLLM's tags
        self.started = time.time_ns()
        self.grammars, self.reloads = [], 0
        self.load(flags.model)

    def load(self, folder):
        assert "weights" not in self.asleep, "an illegal memory access"
        for path in Path(folder).glob("*.safetensors"):
            self.tensors |= {
                name: xxhash.xxh64_intdigest(t.tobytes()) for name, t in load_file(path).items()
            }

    async def step_forever(self):
        while True:
            await asyncio.sleep(self.flags.step_ms / 1000)
            salt = sum(self.tensors.values())
            for request in [] if self.paused else list(self.requests.values()):
                self.step(request, salt)

    def step(self, request, salt):
        assert not self.asleep, "an illegal memory access"
        params, tokens = request.params, request.tokens
        seed = params.get("seed", 0) if params.get("temperature", 1) else 0
        request.kv_salt = request.kv_salt or salt
        draw = hash((salt, request.kv_salt, seed, len(tokens), tokens[-1]))
        ranked = [_TOKENS[(draw + rank) % len(_TOKENS)] for rank in range(len(_TOKENS))]
        kept = ranked[: params.get("top_k") or None]
        token = kept[-1 if seed else 0]
        if bias := params.get("logit_bias"):
            token = int(max(bias, key=bias.get))
        if options := params.get("structured_outputs", {}).get("choice"):
            token = [*(ord(letter) - 30 for letter in options[0]), 2][len(request.versions)]
        tokens.append(token)
        request.versions.append(self.version)
        choice = {"index": 0, "finish_reason": None, "token_ids": [token], "weight_versions": None}
        if self.flags.return_sampling_mask:
            choice["sampling_mask"] = [sorted({*kept, token})]
        if (count := params.get("logprobs")) is not None:
            order = list(dict.fromkeys([*ranked, token]))
            entries = [
                {
                    "token_id": t,
                    "logprob": -order.index(t) - draw % 997 / 997,
                    "rank": order.index(t) + 1,
                }
                for t in list(dict.fromkeys([token, *ranked]))[: max(count, 1)]
            ]
            choice["logprobs"] = {"content": [entries[0] | {"top_logprobs": entries}]}
        if token in params.get("stop_token_ids", ()):
            choice["finish_reason"] = "stop"
        elif len(request.versions) >= params["max_tokens"]:
            choice["finish_reason"] = "length"
        if not choice["finish_reason"]:
            request.send({"usage": None, "choices": [choice]})
            return
        choice["weight_versions"], start = [], 0
        for version, run in itertools.groupby(request.versions):
            choice["weight_versions"].append(
                {"version": version, "start": start, "end": start + len([*run])}
            )
            start = choice["weight_versions"][-1]["end"]
        request.send({"usage": None, "choices": [choice]})
        if request.usage:
            request.send(
                {
                    "usage": {"prompt_tokens_details": {"cached_tokens": request.cached}},
                    "choices": [],
                }
            )
        request.end()
        del self.requests[request.writer]

    def generate(self, writer, body):
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        tokens, key = body["token_ids"], (body.get("cache_salt"), *body["token_ids"])
        cached = (len(tokens) - 1) // 16 * 16 if key in self.cache else 0
        request = Request(writer, tokens, body["sampling_params"], "stream_options" in body, cached)
        if refusal := self.refusal(request.params):
            request.send(_error(refusal, 400))
            request.end()
        else:
            self.grammars += request.params.get("structured_outputs", {}).items()
            self.cache.add(key)
            self.requests[writer] = request

    def refusal(self, params):
        if (params.get("logprobs") or 0) > MAX_LOGPROBS:
            return "Requested sample logprobs are greater than max allowed"
        if self.flags.return_sampling_mask and params.get("temperature", 1) <= 0:
            return "sampling distribution replay requires temperature > 0"
        if self.flags.return_sampling_mask and params.get("top_k", 0) <= 0:
            return "sampling distribution replay requires top_k > 0"
        return None

    def answer(self, path, query, body):
        match path:
            case "/health":
                return None
            case "/v1/models":
                return {
                    "data": [
                        {"id": self.flags.model, "root": self.flags.model, "max_model_len": 32768}
                    ]
                }
            case "/server_info":
                return {"vllm_config": self.config()}
            case "/get_world_size":
                return {"world_size": self.flags.ranks}
            case "/metrics":
                return b"vllm:num_requests_running %d\n" % len(self.requests)
            case "/weight_info":
                return {"weight_version": self.version}
            case "/update_weight_version":
                self.version = body["new_version"]
                return {"success": True, "new_version": self.version}
            case "/pause" | "/resume":
                assert path == "/resume" or query["mode"] == "keep", "only `keep` is modelled"
                self.paused = path == "/pause"
                return {"status": f"{path[1:]}d"}
            case "/sleep":
                return self.sleep(int(query["level"]))
            case "/wake_up":
                return self.wake_up(query.get("tags"))
            case "/asleep":
                return sorted(self.asleep)
            case "/is_paused":
                return {"is_paused": self.paused}
            case "/reset_prefix_cache":
                if success := not self.requests or query.get("reset_running_requests") == "true":
                    self.cache.clear()
                    for request in self.requests.values():
                        request.kv_salt = None
                return {"success": success}
            case "/collective_rpc":
                assert body["method"] == "reload_weights"
                self.load(body["kwargs"]["weights_path"])
                self.reloads += 1
                return {"results": [None]}
            case "/seen":
                return {"grammars": self.grammars, "reloads": self.reloads}
            case "/transfers":
                return self.transfers
        return self.transfer(path, body)

    def sleep(self, level):
        """Modelled on the source of vLLM 0.35 alone, as is `wake_up`."""
        assert self.flags.enable_sleep_mode
        self.paused = True
        self.cache.clear()
        if level == 2 and "weights" not in self.asleep:
            self.tensors = dict.fromkeys(self.tensors, 0)
        self.asleep = {"weights", "kv_cache"}
        return {"status": "sleeping", "level": level}

    def wake_up(self, tag):
        self.asleep -= {tag} if tag else {"weights", "kv_cache"}
        if not self.asleep:
            self.paused = False
        return {"status": "sleeping" if self.asleep else "awake"}

    def transfer(self, path, body):
        """Modelled on vLLM's source alone. A part's `seed` stands for what NCCL would carry."""
        self.transfers.append([path, body, self.paused])
        if path == "/update_weights":
            info, active, self.updating = body["update_info"], self.updating, False
            assert active, "start_weight_update must be called before update_weights."
            self.tensors |= dict.fromkeys(info["names"], info["seed"])
            self.updating = True
        elif path != "/init_weight_transfer_engine":
            starting = {"/start_weight_update": True, "/finish_weight_update": False}[path]
            assert self.updating != starting, f"{path} is out of turn"
            self.updating = starting
        return {"message": "done"}

    def config(self):
        masks = self.flags.return_sampling_mask
        return {
            "instance_id": str(self.started),
            "structured_outputs_config": {
                "backend": self.flags.grammar_backend,
                "reasoning_parser": self.flags.reasoning_parser,
                "enable_in_reasoning": self.flags.enable_in_reasoning == "true",
            },
            "model_config": {
                "dtype": "torch.float32",
                "logprobs_mode": "processed_logprobs" if masks else "raw_logprobs",
                "return_sampling_mask": masks,
                "max_logprobs": MAX_LOGPROBS,
                "enable_sleep_mode": self.flags.enable_sleep_mode,
            },
            "scheduler_config": {"max_num_seqs": 1024, "policy": "fcfs"},
            "cache_config": {"num_gpu_blocks": 4096, "block_size": 16},
            "parallel_config": {"data_parallel_size": 1},
            "weight_transfer_config": {"backend": "nccl"},
        }

    async def serve(self, reader, writer):
        try:
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = dict(line.lower().split(": ", 1) for line in lines)
                body = orjson.loads(
                    await reader.readexactly(int(headers.get("content-length", 0))) or b"{}"
                )
                url = urlsplit(first.split()[1])
                if url.path == "/inference/v1/generate":
                    self.generate(writer, body)
                    continue
                try:
                    status, reply = 200, self.answer(url.path, dict(parse_qsl(url.query)), body)
                except (AssertionError, KeyError) as error:
                    status, reply = 500, _error(repr(error), 500)
                content = reply if isinstance(reply, bytes) else orjson.dumps(reply)
                writer.write(
                    b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b"
                    % (status, len(content), content)
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            self.requests.pop(writer, None)
            writer.close()


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--enable-sleep-mode", action="store_true")
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--return-sampling-mask", action="store_true")
    parser.add_argument("--reasoning-parser", default="")
    grammars = "--structured-outputs-config"
    parser.add_argument(f"{grammars}.backend", dest="grammar_backend", default="auto")
    parser.add_argument(f"{grammars}.enable_in_reasoning", dest="enable_in_reasoning")
    stand_in = StandIn(flags := parser.parse_args())
    async with await asyncio.start_server(stand_in.serve, flags.host, flags.port, backlog=2048):
        await stand_in.step_forever()


if __name__ == "__main__":
    uvloop.run(main())
