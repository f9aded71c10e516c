"""Loading adapters into a fleet of simulated workers, and checking what answers to their names."""

import shutil

from loadtest.harness.adapters import write_adapter
from loadtest.harness.simulation import expected_tokens
from tests.support.calls import ENDLESS, GENERATE, Call, generate

LOAD = "/load_lora_adapter"
UNLOAD = "/unload_lora_adapter"


class Trainer:
    """Each label is another adapter. Like SkyRL, it writes all of a name's to one folder."""

    def __init__(self, folder, model, checkpoints=()):
        self._folder = folder
        self._model = model
        self._originals = dict(checkpoints)

    def save(self, name, label):
        """Returns the body of its load."""
        if label not in self._originals:
            original = self._folder / "originals" / label
            self._originals[label] = write_adapter(original, self._model, len(self._originals))
        shutil.copytree(self._originals[label], self.folder_of(name), dirs_exist_ok=True)
        return {"lora_name": name, "lora_path": str(self.folder_of(name)), "weight_version": label}

    def folder_of(self, name):
        return self._folder / "saved" / name

    def load(self, gateway, name, label):
        response = gateway.http.post(LOAD, json=self.save(name, label))
        assert response.status_code == 200, response.text

    def check(self, tokens, spans):
        """Returns the spans' labels, once the tokens are found to be theirs."""
        assert tokens == expected_tokens([5, 6, 7], spans, self._originals)
        return [span["version"] for span in spans]

    def assert_serves(self, gateway, name, label, base="default"):
        response = ask(gateway, name)
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        (span,) = choice["weight_versions"]
        assert span["base_version"] == base
        self.check(choice["token_ids"], [span | {"version": label}])
        assert span["version"] == label or span["version"].startswith(f"{name}@")


def ask(gateway, name):
    return gateway.http.post(GENERATE, json=generate() | {"model": name})


def stream_of(gateway, name, max_tokens=ENDLESS):
    body = generate(stream=True, max_tokens=max_tokens) | {"model": name}
    return Call(gateway, GENERATE, body).read_tokens(1)


def adapters_of(gateway):
    return {each["name"]: each for each in gateway.http.get("/status").json()["adapters"]}
