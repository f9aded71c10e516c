"""A simulated worker that takes images, and whose tokens depend on their files.

Run as a module in place of the worker's, on the tiny checkpoint. The upload of a GIF hangs.
With LOSES_IMAGES set, every upload fails.
"""

import asyncio
import os
import zlib
from dataclasses import replace
from functools import partial

from engine_worker import main
from engine_worker.backends.stepped import loading
from engine_worker.engines.simulated import SimulatedEngine
from engine_worker.membership import routes
from loadtest.harness.checkpoints import SPECIAL_TOKENS
from tests.support.images import image_text
from tidegate.protocol.images import ImageTokens
from tidegate.runtime.errors import ApiError

if __name__ == "__main__":
    load_engine = loading.load_engine
    compute = SimulatedEngine._compute
    take_image = routes._Handlers.take_image

    def load_with_images(*arguments):
        loaded = load_engine(*arguments)
        card = replace(loaded.card, images=ImageTokens(SPECIAL_TOKENS[0], token_id=0))
        return replace(loaded, card=card, image_text=partial(image_text, SPECIAL_TOKENS[0]))

    def compute_with_images(engine, chunk, salt):
        for image in chunk.images:
            salt = zlib.crc32(image.file, salt)
        return compute(engine, chunk, salt)

    async def take_some_images(handlers, request):
        if os.environ.get("LOSES_IMAGES"):
            raise ApiError(502, "a proxy has lost it")
        if request.state.body.startswith(b"GIF"):
            await asyncio.Future()
        return await take_image(handlers, request)

    loading.load_engine = load_with_images
    SimulatedEngine._compute = compute_with_images
    routes._Handlers.take_image = take_some_images
    main.main()
