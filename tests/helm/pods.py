"""Rendered pods as local processes: what a kubelet and the cluster's DNS would do, on loopback.

Commands, arguments, variables and probes are the manifests' own. Only two things are rewritten: a
volume's path becomes a folder, and a Service's address becomes that of the pod which it selects.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from loadtest.harness.processes import Process, free_port, is_listening
from loadtest.harness.waiting import wait_for
from tests.helm.chart import selects
from tests.helm.programs import program
from tidegate.runtime.settings import size

ADDRESS = "127.0.0.1"
MODEL = "/checkpoints/tiny"


def local_values():
    """The pods share one address, so each needs a port of its own."""
    return {
        "listenAddress": ADDRESS,
        "model": MODEL,
        "checkpoints": {"existingClaim": "checkpoints"},
        "gateway": {"port": free_port(), "settings": {"lease": 2}},
        "worker": {"engine": "simulated", "port": free_port(), "settings": {"lease": 2}},
        "redis": {"port": free_port()},
    }


class Pod:
    def __init__(self, manifests, name, folder, live=None):
        """A hook that runs before its own revision is applied sees the `live` manifests."""
        self.name = name
        config_maps = (live or manifests).of_kind("ConfigMap")
        self._config_maps = {each["metadata"]["name"]: each["data"] for each in config_maps}
        self._manifests = manifests
        self._folder = folder
        self.container = manifests.container(name)
        volumes = {
            volume["name"]: volume for volume in manifests.pods()[name]["spec"].get("volumes", [])
        }
        self._mounts = {}
        for mount in self.container.get("volumeMounts", []):
            # A mount with no volume in the pod is a StatefulSet's claim.
            volume = volumes.get(
                mount["name"], {"persistentVolumeClaim": {"claimName": mount["name"]}}
            )
            if claim := volume.get("persistentVolumeClaim"):
                place = folder / claim["claimName"]
            elif secret := volume.get("secret"):
                place = folder / secret["secretName"]
            else:
                place = folder / f"{name}-{mount['name']}-{os.urandom(4).hex()}"
            place.mkdir(exist_ok=True)
            self._mounts[mount["mountPath"]] = place
        self.variables = {}
        for entry in self.container["env"]:
            self.variables[entry["name"]] = self._value_of(entry)
        # As in the image, the package's commands and its Python come first.
        self._environment = self.variables | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        }

    def _value_of(self, entry):
        match entry:
            case {"value": text}:
                return self._local(text)
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._manifests.secret(name, key)
            case {"valueFrom": {"configMapKeyRef": {"name": name, "key": key, "optional": True}}}:
                return self._config_maps.get(name, {}).get(key, "")
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return ADDRESS
            case {"valueFrom": {"resourceFieldRef": {"resource": "limits.memory"}}}:
                return str(size(self.container["resources"]["limits"]["memory"]))
        raise AssertionError(f"no source for {entry}")

    def _local(self, text):
        mounts = "|".join(map(re.escape, self._mounts))
        if mounts:
            text = re.sub(
                rf"(^|=)({mounts})(?=/|$)",
                lambda found: f"{found[1]}{self._mounts[found[2]]}",
                text,
            )
        text = re.sub(r"^(\w+://)(tidegate[\w-]*):(\d+)", self._resolved, text)
        return re.sub(r"\$\$|\$\((\w+)\)", self._expanded, text)

    def _expanded(self, found):
        return self.variables[found[1]] if found[1] else "$"

    def _resolved(self, found):
        service = self._manifests.one("Service", found[2])["spec"]
        (target,) = (
            port["targetPort"] for port in service["ports"] if port["port"] == int(found[3])
        )
        (pod,) = (
            name
            for name, pod in self._manifests.pods().items()
            if selects(service["selector"], pod)
        )
        return f"{found[1]}{ADDRESS}:{port_of(self._manifests.container(pod), target)}"

    def start(self, *extra_flags):
        command = [self._local(word) for word in self.container["command"] + self.container["args"]]
        command += extra_flags
        self.process = Process(command, self._folder / f"{self.name}.log", self._environment)
        return self

    def probe(self, kind):
        probe = self.container[f"{kind}Probe"]
        if "exec" in probe:
            command = probe["exec"]["command"]
            return (
                subprocess.run(command, env=self._environment, capture_output=True).returncode == 0
            )
        if "tcpSocket" in probe:
            return is_listening(port_of(self.container, probe["tcpSocket"]["port"]))
        port = port_of(self.container, probe["httpGet"]["port"])
        url = f"http://{ADDRESS}:{port}{probe['httpGet']['path']}"
        try:
            return httpx.get(
                url, timeout=probe["timeoutSeconds"], trust_env=False, verify=False
            ).is_success
        except httpx.TransportError:
            return False

    def passing(self):
        kinds = ("startup", "liveness", "readiness")
        return {kind: self.probe(kind) for kind in kinds if f"{kind}Probe" in self.container}

    def wait_until_ready(self):
        wait_for(lambda: all(self.passing().values()), 120, self.process.output)


def port_of(container, name):
    (number,) = (port["containerPort"] for port in container["ports"] if port["name"] == name)
    return number


class LocalRelease:
    """Each claim is the folder of that name in `folder`."""

    def __init__(self, manifests, folder):
        self.manifests = manifests
        self.folder = folder
        self.pods = {}
        self.control = httpx.Client(
            base_url=f"http://{ADDRESS}:{port_of(manifests.container('gateway'), 'http')}",
            headers={"authorization": f"Bearer {manifests.secret('tidegate', 'admin-key')}"},
            timeout=30,
            trust_env=False,
        )

    def start(self, *names):
        if "redis" in names:
            program("redis-server")
        for name in names:
            self.pods[name] = Pod(self.manifests, name, self.folder).start()
            if name == "redis":
                self.pods[name].wait_until_ready()

    def wait_until_ready(self):
        for pod in self.pods.values():
            pod.wait_until_ready()

    def kill(self, *names):
        for name in names:
            self.pods.pop(name).process.kill()

    def call(self, path, **body):
        response = self.control.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def status(self):
        return self.control.get("/status").raise_for_status().json()

    def run_helm_test(self):
        process = Pod(self.manifests, "test", self.folder).start().process
        return process.popen.wait(60), process.output().splitlines()[-1]

    def close(self):
        self.kill(*self.pods)
        self.control.close()
