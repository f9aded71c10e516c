"""Finding what a parse has asked for: images at URLs, and workers' texts for sizes of image."""

from gateway.dispatch.worker_client import LINK_ERRORS
from gateway.dispatch.workers import Workers
from gateway.images.fetching import fetch_all
from gateway.images.wanted import Found, ImagesWanted, TextKey
from gateway.settings import GatewaySettings
from tidegate.protocol.images import ImageText
from tidegate.runtime.errors import ApiError


async def look_up(
    wanted: ImagesWanted, found: Found, workers: Workers, settings: GatewaySettings
) -> Found:
    """`found`, and what is wanted too. Raises ApiError."""
    files = dict(found.files)
    if wanted.urls:
        files |= await fetch_all(list(dict.fromkeys(wanted.urls)), settings)
    texts = dict(found.texts)
    for key in wanted.texts:
        texts[key] = await _ask_for_text(workers, key)
    return Found(files, texts)


async def _ask_for_text(workers: Workers, key: TextKey) -> ImageText:
    """Any worker with that processor will do, even one that is paused or stale."""
    able = [
        link
        for link in workers.links.values()
        if link.report
        and link.card
        and (link.card.digest, link.card.images) == (key.model_digest, key.tokens)
    ]
    for link in sorted(able, key=lambda link: (not link.is_lively, link.load)):
        try:
            return await link.client.image_text(key.width, key.height)
        except LINK_ERRORS:
            continue
    raise ApiError(503, "no worker that takes images has answered", code="no_workers")
