"""Pictures, and a stand-in for a model's processor that needs no torch."""

import base64
import io
import json
import struct
import zlib
from dataclasses import replace

from PIL import Image
from tokenizers import Tokenizer

from gateway.api.dialects import chat
from gateway.images.wanted import Found, ImagesWanted
from tests.support import published_templates
from tests.support.scripted_model import ScriptedModel
from tidegate.protocol.images import ImageText, ImageTokens

PAD = "<|image_pad|>"


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def picture(colour="red", size=(32, 32), format="PNG"):
    return saved(Image.new("RGB", size, colour), format)


def claiming_size(width, height):
    """A tiny PNG whose header claims that size, so that decoding it would fail."""
    file = picture()
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def part(image):
    """A chat message's part, from a file or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*images, text="What is this?"):
    return [{"role": "user", "content": [*map(part, images), {"type": "text", "text": text}]}]


def with_results(*images):
    """A conversation in which a tool has returned each of the images."""
    messages = [{"role": "user", "content": "Look."}]
    for number, image in enumerate(images):
        call = {"id": f"call{number}", "function": {"name": "look", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": [part(image)]})
    return messages


def image_text(token, width, height):
    """A token for each square of 16 pixels."""
    if max(width, height) > 200 * min(width, height):
        raise ValueError("its aspect ratio is over 200")
    return token * (-(-width // 16) * -(-height // 16))


class SightedModel(ScriptedModel):
    """A published template, in a gateway whose workers' answers come at once."""

    def __init__(self, template="qwen3_vl", placeholder=PAD, context=1 << 20, **settings):
        files = published_templates.files_of(template)
        tokenizer = Tokenizer.from_str(files.tokenizer_json)
        tokenizer.add_special_tokens([placeholder])
        super().__init__(replace(files, tokenizer_json=tokenizer.to_str()), **settings)
        tokens = ImageTokens(placeholder, self.tokenizer.token_to_id(placeholder), template)
        self.card = replace(self.card, images=tokens, max_model_len=context)
        self.catalog.models = {"fleet": replace(self.catalog.models["fleet"], card=self.card)}

    def parse(self, dialect=chat, **body):
        return self.run(dialect.parse, **body)

    def run(self, job, **body):
        body = json.dumps(body).encode()
        self.answers = {}
        while True:
            try:
                return job(body, replace(self.catalog, found_images=Found(texts=self.answers)))
            except ImagesWanted as wanted:
                if not wanted.texts:
                    raise
                self.answers |= {key: _answer(key) for key in wanted.texts}


def _answer(key):
    try:
        return ImageText(image_text(key.tokens.placeholder, key.width, key.height))
    except ValueError as error:
        return ImageText(refusal=str(error))
