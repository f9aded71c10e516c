import base64
import json

import pytest

from gateway.api.dialects import completions, generate, sglang
from gateway.api.render import render
from tests.support.images import PAD, SightedModel, asking, data_url, picture
from tidegate.runtime.errors import ApiError

RED, WIDE = picture("red"), picture("green", (48, 16))
URLS = [data_url(RED), data_url(WIDE)]


@pytest.fixture(scope="module")
def model():
    return SightedModel()


def places(request):
    return [[(each.file, each.start, each.end) for each in images] for images in request.images]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 2, "top_k": 5, "stop": "x", "logit_bias": {"7": 1}, "ignore_eos": True},
        {"max_tokens": 3, "logprobs": True, "response_format": {"type": "json_object"}},
        {"structured_outputs": {"choice": ["a", "b"]}, "temperature": 0},
    ],
)
def test_a_rendered_request_asks_the_generate_route_for_what_chat_would(model, options):
    body = {"messages": asking(RED, WIDE), "seed": 1, **options}
    chat = model.parse(**body).request
    parsed = model.parse(generate, **json.loads(model.run(render, **body)))
    for name in ("prompts", "images", "sampling", "n", "prefixes"):
        assert getattr(parsed.request, name) == getattr(chat, name)
    assert not parsed.ignored_fields


def test_features_pair_with_a_trainers_own_ids_and_their_hashes_are_not_trusted(model):
    features = json.loads(model.run(render, messages=asking(RED, WIDE)))["features"]
    digests = features["mm_hashes"]["image"]
    features["mm_hashes"] = {"image": ["0" * 64] * 2}
    ids = model.encode(f"a{PAD * 4}b{PAD * 3}c")
    with pytest.raises(ApiError, match=r"mm_placeholders.image\[0\].* from 1 up to 5"):
        model.parse(generate, token_ids=ids, features=features)

    features["mm_placeholders"]["image"] = [{"offset": 1, "length": 4}, {"offset": 6, "length": 3}]
    request = model.parse(generate, token_ids=ids, features=features).request
    assert places(request) == [[(RED, 1, 5), (WIDE, 6, 9)]]
    assert [image.digest for image in request.images[0]] == digests

    features["kwargs_data"] = None
    with pytest.raises(ApiError, match="its file"):
        model.parse(generate, token_ids=ids, features=features)


@pytest.mark.parametrize("text", [f"a{PAD}b{PAD}c", f"a{PAD * 4}b{PAD * 3}c"])
def test_sglangs_prompt_may_have_placeholders_or_the_processors_tokens(model, text):
    images = [URLS[0], base64.b64encode(WIDE).decode()]
    for prompt in ({"text": text}, {"input_ids": model.encode(text)}):
        request = model.parse(sglang, image_data=images, **prompt).request
        assert request.prompts == [model.encode(f"a{PAD * 4}b{PAD * 3}c")]
        assert places(request) == [[(RED, 1, 5), (WIDE, 6, 9)]]


def test_each_prompt_of_a_batch_has_its_own_images(model):
    request = model.parse(
        sglang, text=[PAD * 2, "a", PAD], image_data=[URLS, None, URLS[1]]
    ).request
    assert places(request) == [[(RED, 0, 4), (WIDE, 4, 7)], [], [(WIDE, 0, 3)]]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"text": "no placeholder", "image_data": URLS[0]}, "text"),
        ({"text": PAD * 5, "image_data": URLS[0]}, "text"),
        ({"text": f"{PAD * 3}a{PAD * 4}", "image_data": URLS}, "image_data[0]"),
        ({"text": PAD, "image_data": ["/home/me/cat.png"]}, "image_data[0]"),
        ({"text": PAD, "image_data": [{"format": "processor_output"}]}, "image_data"),
        ({"text": [PAD] * 3, "image_data": URLS}, "image_data"),
    ],
)
def test_images_that_dont_fit_their_prompt_are_refused(model, body, param):
    with pytest.raises(ApiError) as raised:
        model.parse(sglang, **body)
    assert (raised.value.status, raised.value.param) == (400, param)


@pytest.mark.parametrize(
    ("dialect", "field", "others", "remedy"),
    [
        (generate, "token_ids", {}, "features"),
        (generate, "token_ids", {"features": {}}, "features"),
        (sglang, "input_ids", {"image_data": []}, "image_data"),
        (completions, "prompt", {}, "messages"),
    ],
)
def test_an_images_tokens_need_their_image(model, dialect, field, others, remedy):
    with pytest.raises(ApiError, match=remedy) as raised:
        model.parse(dialect, **{field: model.encode(f"a{PAD * 4}b")}, **others)
    assert (raised.value.status, raised.value.param) == (400, field)
    sampled = model.encode(f"a{PAD * 3}b{PAD}")
    assert model.parse(dialect, **{field: sampled}, **others).request.prompts == [sampled]


def test_a_prompt_of_a_batch_can_not_lack_its_image(model):
    with pytest.raises(ApiError, match="no image"):
        model.parse(sglang, text=[PAD * 4] * 2, image_data=[URLS[0], None])


def test_no_more_sizes_are_asked_for_once_a_trainers_prompt_is_too_long():
    model = SightedModel(context=100)
    urls = [data_url(picture(size=(300 + extra, 98))) for extra in range(40)]
    with pytest.raises(ApiError) as raised:
        model.parse(sglang, text=PAD * 40, image_data=urls)
    assert raised.value.code == "context_length_exceeded"
    assert len(model.answers) == 4
