"""The transport of a hand-off, against a server that a test scripts byte by byte."""

import asyncio
import contextlib
import random
import ssl
import subprocess
from http.client import HTTPException
from unittest import mock

import httpx
import psutil
import pytest

from engine_worker.backends.stepped import download
from engine_worker.backends.stepped.download import Download
from engine_worker.backends.stepped.handoff import HandoffPuller
from engine_worker.membership.backend import HandoffCounts
from engine_worker.scheduling.plan import MemoryNeeds, MemoryPlan
from engine_worker.scheduling.scheduler import Scheduler
from engine_worker.scheduling.sequence import Sequence
from loadtest.harness.waiting import wait_for
from tidegate.protocol.sampling import Sampling

CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"
BODY = random.Random(0).randbytes(300_000)


def chunks(body, size):
    pieces = (body[start : start + size] for start in range(0, len(body), size))
    return b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)


class Server:
    def __init__(self, reply, hangs):
        self.reply, self.hangs = reply, hangs
        self.asked, self.was_left = asyncio.Event(), asyncio.Event()

    async def answer(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            self.request = await reader.readuntil(b"\r\n\r\n")
            self.asked.set()
            writer.write(self.reply)
            await writer.drain()
            if self.hangs:
                await reader.read()
        self.was_left.set()


@contextlib.asynccontextmanager
async def serving(reply, *, hangs=False, tls=None):
    server = Server(reply, hangs)
    async with await asyncio.start_server(server.answer, "127.0.0.1", 0, ssl=tls) as listener:
        server.port = listener.sockets[0].getsockname()[1]
        server.url = httpx.URL(f"{'https' if tls else 'http'}://127.0.0.1:{server.port}/b?end=2")
        yield server
    await asyncio.to_thread(wait_for, lambda: not connections_to(server.port))


def connections_to(port):
    return [each for each in psutil.Process().net_connections() if each.raddr[1:] == (port,)]


async def receive(server, sizes=(300_000,), timeout=60):
    buffers = [bytearray(size) for size in sizes]
    with Download(server.url, {"authorization": "Bearer key"}, timeout) as transfer:
        await transfer.start()
        for buffer in buffers:
            await transfer.fill(memoryview(buffer))
        await transfer.finish()
    return b"".join(buffers)


@pytest.mark.parametrize(
    "reply",
    [
        CHUNKED + chunks(BODY, 100_000) + LAST_CHUNK,
        CHUNKED + chunks(BODY, 777) + LAST_CHUNK,
        b"HTTP/1.1 200 OK\r\ncontent-length: 300000\r\n\r\n" + BODY,
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    ],
    ids=["a chunk for each piece", "other chunks", "a length", "until the close"],
)
async def test_the_body_arrives_however_a_proxy_frames_it(reply):
    async with serving(reply) as server:
        assert await receive(server, [100_000, 0, 199_999, 1]) == BODY
    assert server.request.startswith(b"GET /b?end=2 HTTP/1.1\r\n")
    assert b"\r\nauthorization: Bearer key\r\n" in server.request


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 409 Conflict\r\ncontent-length: 300000\r\n\r\n" + BODY, "answered 409"),
        (CHUNKED + chunks(BODY[:-1], 100_000) + LAST_CHUNK, "broke off"),
        (CHUNKED + chunks(BODY, 100_000)[:-9], "IncompleteRead"),
        (CHUNKED + chunks(BODY + b"!", 100_000) + LAST_CHUNK, "longer than expected"),
    ],
    ids=["refused", "short", "cut", "long"],
)
async def test_any_other_answer_raises(reply, cause):
    async with serving(reply) as server:
        with pytest.raises((ConnectionError, HTTPException), match=cause):
            await receive(server)


STALLS = pytest.mark.parametrize("sent", [b"", CHUNKED + b"ff\r\nab"], ids=["head", "body"])


@STALLS
async def test_silence_times_out(sent):
    async with serving(sent, hangs=True) as server:
        with pytest.raises(TimeoutError):
            await receive(server, timeout=0.05)


@STALLS
async def test_a_cancel_closes_the_connection_under_a_waiting_read(sent):
    async with serving(sent, hangs=True) as server:
        receiving = asyncio.create_task(receive(server))
        await server.asked.wait()
        await asyncio.wait([receiving], timeout=0.05)
        assert receiving.cancel()
        await asyncio.wait_for(server.was_left.wait(), 10)


async def test_a_silent_prefill_worker_costs_its_queued_hand_offs_no_timeout_of_their_own():
    scheduler = Scheduler(MemoryPlan(8), 100, max_num_seqs=1, max_batched_tokens=100)
    engine = mock.Mock(needs=MemoryNeeds(block_bytes=64), block_layout="plain", dtype="float32")
    counts, ended = HandoffCounts(), asyncio.Event()
    puller = HandoffPuller(
        scheduler, engine, None, mock.Mock(lease=0.05, worker_key=None), counts, ended.set
    )
    async with serving(b"", hangs=True) as server:
        hung = f"http://127.0.0.1:{server.port}"
        for key in range(2):
            sequence = Sequence(("link", key), [key] * 20, 20, Sampling(1))
            sequence.pull_url = f"{hung}/links/link/blocks/{key}"
            scheduler.add(sequence)
            scheduler.enqueue(sequence)
        scheduler.schedule()
        puller.start_due(generation=0)
        await ended.wait()
    assert counts.outcomes == {"failed": 1}
    assert [each.pull_url for each in scheduler.sequences.values()] == [None, None]


async def test_tls_needs_a_trusted_certificate(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=worker"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)

    async with serving(CHUNKED + chunks(BODY, 100_000) + LAST_CHUNK, tls=tls) as server:
        with pytest.raises(ssl.SSLCertVerificationError):
            await receive(server)
        assert not server.asked.is_set()
        monkeypatch.setattr(
            download, "_tls", lambda: ssl.create_default_context(cafile=certificate)
        )
        assert await receive(server) == BODY
