"""A trainer's view of an episode, and the checks on what it reads."""

import pytest
from safetensors.numpy import load_file

from engine_worker.engines.simulated import FINAL_NORM, salt_of
from loadtest.harness.checkpoints import byte_tokenizer, write_checkpoint
from tests.support import cued_worker
from tests.support.published_templates import source_of

_TOKENIZER = byte_tokenizer()


class Episode:
    def __init__(self, fleet, **terms):
        self._fleet = fleet
        created = fleet.gateway.call("/episodes", terms)
        self.id = created["id"]
        self.base_url = created["base_url"]
        self.path = f"/episodes/{self.id}"

    def read(self):
        return self._fleet.gateway.get(self.path).raise_for_status().json()

    def trajectories(self):
        return self.read()["trajectories"]

    def delete(self):
        return self._fleet.gateway.http.delete(self.path).raise_for_status().json()


class Weights:
    """Rolls out new weights of a thinking model, and remembers each version's folder."""

    def __init__(self, fleet, **config):
        self._fleet = fleet
        self._config = config
        self.folders = {}
        fleet.model = self._write("model")

    def roll_out(self):
        version = f"step-{len(self.folders)}"
        self.folders[version] = self._write(version)
        body = {"model_path": str(self.folders[version]), "weight_version": version}
        assert self._fleet.gateway.call("/roll_out_weights", body)["changed"]
        return version

    def check_cued_logprobs(self, trajectory):
        tokens = trajectory["token_ids"]

        def reference(folder, start, end):
            salt = salt_of(load_file(folder / "model.safetensors")[FINAL_NORM].tobytes())
            return [
                cued_worker.logprob_of(tokens[at], tokens[:at], salt) for at in range(start, end)
            ]

        self._check(trajectory, reference)

    def check_real_logprobs(self, trajectory):
        import torch

        from tests.support.logprobs import model_of

        tokens = torch.tensor(trajectory["token_ids"])

        def reference(folder, start, end):
            with torch.no_grad():
                logits = model_of(folder)(tokens[None, :end]).logits[0, start - 1 : end - 1]
            return logits.log_softmax(-1).gather(1, tokens[start:end, None])[:, 0].tolist()

        self._check(trajectory, reference)

    def _check(self, trajectory, reference):
        """Each token in the loss is in a span, and has its logprob under that span's weights."""
        expected = {}
        for span in trajectory["weight_versions"]:
            start, end = span["start"], span["end"]
            expected |= enumerate(reference(self.folders[span["version"]], start, end), start)
        in_loss = [at for at, counts in enumerate(trajectory["loss_mask"]) if counts]
        assert in_loss
        found = [trajectory["logprobs"][at] for at in in_loss]
        assert found == pytest.approx([expected[at] for at in in_loss], abs=1e-4)

    def _write(self, name):
        seed = len(self.folders) + (name != "model")
        folder = self._fleet.folder / name
        return write_checkpoint(folder, seed=seed, chat_template=source_of("qwen3"), **self._config)


def text_of(trajectory, *, in_loss=False):
    pairs = zip(trajectory["token_ids"], trajectory["loss_mask"], strict=True)
    tokens = [token for token, counts in pairs if counts or not in_loss]
    return _TOKENIZER.decode(tokens, skip_special_tokens=False)


def versions_of(trajectory):
    return list(dict.fromkeys(span["version"] for span in trajectory["weight_versions"]))


def replace_gateway(fleet, **settings):
    """Kills the first gateway. Another takes its address, as behind a load balancer."""
    killed = fleet.gateway
    killed.kill()
    fleet.add_gateway(port=killed.port, **settings)
    fleet.gateways[0], fleet.gateways[-1] = fleet.gateways[-1], killed
    fleet.wait_ready(len(fleet.workers))
