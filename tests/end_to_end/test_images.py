"""Images from a client to a worker's engine. The worker's tokens depend on their files."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from loadtest.harness.checkpoints import SPECIAL_TOKENS
from loadtest.harness.waiting import wait_for
from tests.support.calls import Call, complete, stream
from tests.support.images import asking, data_url, picture, with_results

CHAT = "/v1/chat/completions"
SIGHTED = "tests.support.sighted_worker"
RED, BLUE = picture("red"), picture("blue")


@pytest.fixture(scope="module")
def started(module_fleet):
    """One of its two workers takes no images."""
    module_fleet.add_worker(module=SIGHTED)
    module_fleet.add_worker()
    module_fleet.add_gateway(allowed_media_domains="127.0.0.1")
    module_fleet.wait_ready(2)
    yield module_fleet
    module_fleet.wait_clean()


def body(*images, **options):
    usual = {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
    return {"messages": asking(*images), **usual, **options}


def answers(fleet, *images, **options):
    reply = fleet.gateway.call(CHAT, body(*images, **options))
    return [choice["token_ids"] for choice in reply["choices"]]


def test_each_choice_sees_its_own_images_on_the_worker_that_takes_them(started):
    [red] = answers(started, RED)
    assert answers(started, RED, n=3) == [red] * 3
    assert answers(started, BLUE) != [red]
    assert answers(started, RED, BLUE) != answers(started, BLUE, RED)
    assert started.workers[1].stats()["generated_tokens"] == 0


def test_only_the_same_image_is_found_in_the_cache(started):
    def usage(colour):
        return started.gateway.call(CHAT, body(picture(colour, (256, 64))))["usage"]

    counted = started.gateway.call("/tokenize", {"messages": asking(picture("tan", (256, 64)))})
    assert usage("tan")["prompt_tokens"] == counted["count"] > 64
    assert usage("tan")["prompt_tokens_details"]["cached_tokens"] > 64
    assert usage("pink")["prompt_tokens_details"]["cached_tokens"] == 0


def test_an_image_at_a_url_is_the_same_image(started, tmp_path):
    (tmp_path / "red.png").write_bytes(RED)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        try:
            assert answers(started, f"{url}/red.png") == answers(started, RED)
            error = started.gateway.post(CHAT, body(RED, f"{url}/gone.png")).json()["error"]
            assert (error["param"], error["code"]) == ("messages[0].content[1]", "invalid_image")
            started.gateway.call(CHAT, body() | {"messages": with_results(f"{url}/gone.png")})
        finally:
            site.shutdown()
    assert url not in started.gateway.output()


def test_a_batch_that_is_spread_keeps_each_prompts_images(started):
    def outputs(files):
        sampling = {"max_new_tokens": 8, "temperature": 0}
        fields = {"text": [SPECIAL_TOKENS[0]] * len(files), "sampling_params": sampling}
        replies = started.gateway.call(
            "/generate", fields | {"image_data": [*map(data_url, files)]}
        )
        return [reply["output_ids"] for reply in replies]

    assert outputs([RED, BLUE, BLUE, RED]) == outputs([RED, BLUE]) + outputs([BLUE, RED])
    assert outputs([RED]) != outputs([BLUE])


@pytest.mark.slow
def test_a_large_image_comes_back_whole_from_the_parsing_child(started):
    large = picture("red", (3000, 2000)) + os.urandom(3 << 20)
    assert answers(started, large) == answers(started, large) != answers(started, large + b"x")


@pytest.mark.slow
def test_an_upload_that_hangs_holds_up_no_request_and_no_abort(fleet):
    fleet.start(module=SIGHTED)
    with Call(fleet.gateway, CHAT, body(picture(format="GIF"))):
        wait_for(lambda: fleet.total("waiting") == 1)
        with stream(fleet.gateway) as other:
            other.read_tokens(1)
        wait_for(lambda: fleet.total("running") == 0)
        assert complete(fleet.gateway) and answers(fleet, RED)
        assert fleet.total("waiting") == 1
    fleet.wait_clean()


@pytest.mark.slow
def test_images_survive_a_failed_upload_a_hand_off_and_a_failover(fleet):
    fleet.add_worker(module=SIGHTED, environment={"LOSES_IMAGES": "1"})
    decoders = [fleet.add_worker(module=SIGHTED) for _ in range(2)]
    prefill = fleet.add_worker(module=SIGHTED, role="prefill")
    fleet.add_gateway()
    fleet.wait_ready(4)
    image = picture("red", (256, 64))
    [expected] = answers(fleet, image, max_tokens=300)
    assert prefill.stats()["prefilled_tokens"] > 64
    assert sum(worker.stats()["prefilled_tokens"] for worker in decoders) <= 16

    call = Call(fleet.gateway, CHAT, body(image, max_tokens=300, n=2, stream=True))
    call.read_tokens(1)
    fleet.busy_worker().kill()
    call.finish()
    assert call.tokens(0) == call.tokens(1) == expected
    fleet.wait_clean()
