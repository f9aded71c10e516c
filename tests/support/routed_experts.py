"""Routed experts as transformers' routers choose them, and as each server's clients read them."""

import base64
import io

import numpy as np


def routed_by(model, tokens):
    """[positions, layers, top_k], from what the routers return, and not from the experts' side."""
    import torch

    chosen = {}

    def note(layer, output):
        for each in output if isinstance(output, tuple) else [output]:
            if isinstance(each, torch.Tensor) and each.dtype == torch.int64:
                chosen[layer] = each.reshape(len(tokens), -1).numpy()

    hooks = []
    for path, module in model.named_modules():
        if path.endswith((".gate", ".router")):
            layer = next(int(part) for part in path.split(".") if part.isdigit())
            hooks.append(module.register_forward_hook(lambda *call, at=layer: note(at, call[2])))
    with torch.inference_mode():
        model(torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    dense = np.zeros_like(next(iter(chosen.values())))
    layers = model.config.get_text_config().num_hidden_layers
    return np.stack([chosen.get(layer, dense) for layer in range(layers)], axis=1)


def read_vllms(text):
    return np.load(io.BytesIO(base64.b64decode(text, validate=True)))


def read_sglangs(text, layers, top_k):
    return np.frombuffer(base64.b64decode(text, validate=True), np.int32).reshape(-1, layers, top_k)


def read_packed(packed):
    """SkyRL's and prime-rl's."""
    assert next(iter(packed)) == "data"
    data = base64.b64decode(packed["data"], validate=True)
    return np.frombuffer(data, packed["dtype"]).reshape(packed["shape"])
