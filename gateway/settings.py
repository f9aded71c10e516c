"""A gateway's settings."""

import re
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

from gateway.text.formats import REASONING_PARSERS, TOOL_PARSERS
from tidegate.protocol.image_files import MOST_PIXELS
from tidegate.runtime.settings import (
    Heading,
    ProcessSettings,
    count,
    fleet_name,
    keys,
    names,
    number,
    parse_setting,
    seconds,
    setting,
    size,
    switch,
    timeout,
)

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
_HOST = re.compile(r"([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")

_PER_FLEET = re.compile(r"(?P<fleet>[^:=]+):(--)?(?P<flag>[a-z_-]+)=(?P<value>.*)", re.DOTALL)

# With several fleets, these could be right for one at most.
OF_ONE_MODEL = ("served_model_name", "tool_call_parser", "reasoning_parser", "state_file")
MAY_DIFFER_BY_FLEET = (
    *OF_ONE_MODEL,
    "generation_config",
    "auto_truncate",
    "return_sampling_mask",
    "routed_experts_form",
    "packed_layout",
    "update_timeout",
    "handoff_order",
    "max_moves",
    "failover_timeout",
)


def fleet_names(text: str) -> str:
    """Sorted, so that the flags' order can't matter. No fleet's name holds a comma."""
    listed = [fleet_name(name.strip()) for each in names(text) or [""] for name in each.split(",")]
    return ",".join(sorted(set(listed)))


def _listed(text: str) -> list[str]:
    """With commas between. vLLM's flags take a JSON list, so that is read too."""
    listed = text.strip().lower()
    if listed.startswith("[") and not _HOST.match(listed):
        listed = listed[1:].removesuffix("]").replace('"', "")
    return [item.strip() for item in listed.split(",")] if listed else []


def _hosts(text: str) -> tuple[str, ...]:
    hosts = _listed(text)
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise ValueError(f"expected hosts such as example.com or [::1]:9000, not {host!r}")
    return tuple(hosts)


def _origins(text: str) -> tuple[str, ...]:
    """As a browser spells them."""
    origins = [origin.removesuffix("/") for origin in _listed(text)]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise ValueError(f"expected * or origins such as https://example.com, not {origin!r}")
    return tuple(_DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins)


def _http_url(text: str) -> str:
    if not re.fullmatch(r"https?://[^/\s]+\S*", text.strip()):
        raise ValueError("expected an http:// or https:// URL, such as http://collector:4318")
    return text.strip()


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ProcessSettings):
    _address = Heading("address and keys")
    port: int = setting(8000, "port to listen on", number(int, 0, 65535))
    api_key: tuple[str, ...] = setting((), "key for inference; each one given is a caller", keys)
    admin_key: tuple[str, ...] = setting(
        (), "key for control and /status, and for inference too; it may repeat", keys
    )
    keys_file: str | None = setting(
        None, "TOML file of callers, with their keys and shares; it is read again when it changes"
    )
    allowed_origins: tuple[str, ...] | None = setting(
        None, "sites whose pages may call the inference routes, with commas between, or *", _origins
    )

    _fleet = Heading("the fleet")
    fleet: str = setting(
        "default",
        "name of the fleet within Redis; a gateway follows several if it repeats, or has commas",
        fleet_names,
        repeats=True,
    )
    per_fleet: tuple[str, ...] = setting(
        (),
        "FLEET:FLAG=VALUE, a flag for one of several fleets, such as chat:tool-call-parser=hermes; "
        "it may repeat",
        names,
        repeats=True,
    )
    processes: int = setting(1, "gateway processes that share the port", count)
    drain_delay: float = setting(
        5.0, "seconds to serve on after SIGTERM, while /ready fails", seconds
    )
    max_moves: int = setting(
        3, "lost workers that one request may survive; 0 is no failover", number(int, 0)
    )
    failover_timeout: float = setting(
        60.0, "seconds that a moved request waits for a worker", seconds
    )
    handoff_order: str = setting(
        "context-first",
        "whether the decode worker is chosen after the prefill, or reserved first",
        choices=("context-first", "generation-first"),
    )

    _logs = Heading("logs and traces")
    otlp_traces_endpoint: str | None = setting(
        None, "URL to send traces to, by OTLP over HTTP; the OTEL_ variables work too", _http_url
    )

    _model = Heading("the model")
    served_model_name: tuple[str, ...] | None = setting(
        None,
        "the model's name in the API, or a JSON list of that name and its aliases, in which * "
        "matches anything (default: MODEL)",
        names,
    )
    generation_config: str = setting(
        "auto",
        "auto takes sampling defaults from the model's files; vllm takes neutral ones",
        choices=("auto", "vllm"),
    )
    tool_call_parser: str = setting(
        "auto",
        "the format of the model's tool calls; auto takes it from the model's files",
        choices=("auto", *TOOL_PARSERS),
    )
    reasoning_parser: str = setting(
        "auto",
        "the format of the model's thinking; auto takes it from the model's files, and none "
        "leaves thinking in the answer",
        choices=("auto", "none", *REASONING_PARSERS),
    )
    auto_truncate: bool = setting(
        False, "cut a text that is too long to embed or score, in place of refusing it", switch
    )

    _stored = Heading("stored responses and episodes")
    store: str | None = setting(
        None, "URL of the Redis that stores them (default: the fleet's)", str.strip
    )
    store_ttl: float = setting(
        3600.0, "seconds for which a response is kept", number(float, 0.05, 1e9)
    )
    store_size: int = setting(
        128 << 20, "most that a fleet stores; the oldest responses give way", size
    )
    no_store: bool = setting(False, "store no responses or episodes", switch)

    _images = Heading("images")
    allowed_media_domains: tuple[str, ...] | None = setting(
        None, "hosts from which images may be fetched, with commas between (default: none)", _hosts
    )
    media_fetch_timeout: float = setting(
        10.0, "seconds in which a request's images must be fetched", timeout
    )
    max_images: int = setting(100, "most images in a request", number(int, 0))
    max_image_size: int = setting(20 << 20, "largest file of an image", size)
    max_image_pixels: int = setting(
        65_000_000, "most pixels in an image", number(int, 1, MOST_PIXELS)
    )

    _training = Heading("training and updates")
    return_sampling_mask: bool = setting(
        False, "have /inference/v1/generate list the tokens that each token was drawn from", switch
    )
    routed_experts_form: str = setting(
        "vllm",
        "whose form /inference/v1/generate gives routed experts in",
        choices=("vllm", "prime-rl"),
    )
    pause_as_error: bool = setting(
        False,
        "under /v1, fail even a request for token ids or spans that a pause cuts short",
        switch,
    )
    update_timeout: float = setting(
        600.0, "seconds without progress before an update rolls back", timeout
    )
    packed_layout: str | None = setting(
        None,
        "how trainers pack NCCL broadcasts: as vLLM does from 0.35 on, or from 0.28 to 0.34; "
        "without it, a transfer in which the two differ is refused",
        choices=("0.35", "0.28"),
    )

    _limits = Heading("limits on requests")
    max_body_size: int = setting(64 << 20, "largest request body, in bytes or as 64MiB", size)
    body_timeout: float = setting(
        60.0, "seconds in which a request's head must arrive, and then its body", timeout
    )
    parse_timeout: float = setting(
        30.0, "processor seconds for parsing, rendering and tokenising one body", timeout
    )
    max_json_depth: int = setting(64, "deepest nesting in a body", number(int, 4, 200))
    max_n: int = setting(128, "largest n", count)
    max_choices: int = setting(4096, "most choices in a request: prompts times n", count)
    max_stop_strings: int = setting(32, "most stop strings", count)
    max_top_logprobs: int = setting(20, "most alternatives beside a sampled token", number(int, 0))
    max_prompt_logprobs: int = setting(
        100, "most alternatives beside a prompt token", number(int, 0)
    )
    max_prompt_scores: int = setting(
        1_000_000, "most logprobs that a request's prompts may come to", count
    )
    max_output_scores: int = setting(10_000_000, "most logprobs in an unstreamed output", count)
    max_mask_ids: int = setting(50_000_000, "most ids in an unstreamed output's masks", count)
    max_routed_experts: int = setting(500_000_000, "most ids of routed experts in a reply", count)
    max_grammar_size: int = setting(256 << 10, "largest schema, regex or list of choices", size)
    max_unsent_size: int = setting(4 << 20, "unsent output at which a client is dropped", size)
    unsent_timeout: float = setting(
        60.0, "seconds after which a client that reads nothing is dropped", timeout
    )
    keepalive_interval: float = setting(
        10.0, "seconds of silence before a stream gets a keep-alive", timeout
    )

    # A supervisor sets these.
    process_index: int = setting(0, None, number(int, 0))
    state_file: str | None = setting(None, None)
    siblings_lock: str | None = setting(None, None)
    # The chart's name for all of its gateways, which outlasts their fleets' names.
    routes_name: str | None = setting(None, None)

    def __post_init__(self) -> None:
        """Raises ValueError."""
        for text in self.per_fleet:
            self._read_per_fleet(text)
        for name in OF_ONE_MODEL if len(self.fleet_names) > 1 else ():
            if getattr(self, name) not in (None, (), "auto", "none"):
                flag = name.replace("_", "-")
                raise ValueError(
                    f"--{flag} is about one model, and there are several fleets; "
                    f"say which, as in --per-fleet {self.fleet_names[0]}:{flag}=VALUE"
                )

    @cached_property
    def fleet_names(self) -> tuple[str, ...]:
        return tuple(self.fleet.split(","))

    @cached_property
    def by_fleet(self) -> dict[str, Self]:
        """Each fleet's settings, as if the gateway followed no other."""
        own: dict[str, dict[str, Any]] = {fleet: {} for fleet in self.fleet_names}
        for text in self.per_fleet:
            fleet, name, value = self._read_per_fleet(text)
            if name == "served_model_name":  # aliases add up
                value = own[fleet].get(name, self.served_model_name or ()) + value
            own[fleet][name] = value
        return {fleet: replace(self, fleet=fleet, per_fleet=(), **own[fleet]) for fleet in own}

    def _read_per_fleet(self, text: str) -> tuple[str, str, Any]:
        """The fleet, the setting's name and its value."""
        given = _PER_FLEET.fullmatch(text.strip())
        if not given:
            raise ValueError(f"--per-fleet: expected FLEET:FLAG=VALUE, not {text!r}")
        fleet, flag = given["fleet"], given["flag"]
        if fleet not in self.fleet_names:
            raise ValueError(f"--per-fleet: {fleet!r} is none of {', '.join(self.fleet_names)}")
        allowed = {each.name: each for each in fields(self) if each.name in MAY_DIFFER_BY_FLEET}
        field = allowed.get(flag.replace("-", "_"))
        if not field:
            public = [name for name, each in allowed.items() if each.metadata["help"]]
            flags = ", ".join(public).replace("_", "-")
            raise ValueError(f"--per-fleet: {flag} can't differ by fleet; these can: {flags}")
        try:
            return fleet, field.name, parse_setting(field, given["value"])
        except ValueError as error:
            raise ValueError(f"--per-fleet {fleet}:{flag}: {error}") from None
