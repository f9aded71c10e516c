"""A real Kubernetes control plane on loopback. It has no kubelet, so tests set the pods' status."""

import contextlib
import json
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import httpx

from loadtest.harness.processes import Process, free_port, is_listening
from loadtest.harness.waiting import wait_for
from tests.helm.chart import CHART, IMAGE, Helm, merged
from tests.helm.programs import program

_CONTROLLERS = "deployment,replicaset,statefulset,endpoint,disruption,job,garbagecollector"
_GROUPS = {
    "deployments": "apis/apps/v1",
    "statefulsets": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "poddisruptionbudgets": "apis/policy/v1",
}


@contextlib.contextmanager
def control_plane(folder):
    paths = {
        name: program(name)
        for name in ("etcd", "kube-apiserver", "kube-controller-manager", "openssl")
    }
    key = folder / "key.pem"
    certificate = folder / "certificate.pem"
    kubeconfig = folder / "kubeconfig"
    request = (
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [paths["openssl"], *request.split(), "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    token = secrets.token_hex()
    port = free_port()
    (folder / "tokens.csv").write_text(f"{token},tests,tests,system:masters\n")
    url = f"https://127.0.0.1:{port}"
    etcd = f"http://127.0.0.1:{free_port()}"
    peers = f"http://127.0.0.1:{free_port()}"
    config = {
        "clusters": [
            {"name": "tests", "cluster": {"server": url, "certificate-authority": str(certificate)}}
        ],
        "users": [{"name": "tests", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "tests"}}],
        "current-context": "tests",
    }
    kubeconfig.touch(0o600)
    kubeconfig.write_text(json.dumps(config))

    with contextlib.ExitStack() as stack:

        def start(name, **flags):
            arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            process = Process([paths[name], *arguments], folder / f"{name}.log")
            stack.callback(process.kill)
            return process

        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer=url,
            service_cluster_ip_range="198.51.100.0/24",
        )
        api = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate),
            timeout=30,
            trust_env=False,
        )
        stack.enter_context(api)
        wait_for(lambda: is_listening(port) and api.get("/readyz").is_success, 90, server.output)
        start(
            "kube-controller-manager",
            kubeconfig=kubeconfig,
            controllers=_CONTROLLERS,
            secure_port=0,
            leader_elect="false",
            kube_api_qps=500,
        )
        yield api, Helm(folder, kubeconfig)


class Release:
    """The chart in a new namespace, which refuses and warns of what `restricted` forbids."""

    def __init__(self, api, helm):
        self.api = api
        self._helm = helm
        self.namespace = f"test-{secrets.token_hex(4)}"
        labels = {
            f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("warn", "enforce")
        }
        namespace = {"metadata": {"name": self.namespace, "labels": labels}}
        api.post("/api/v1/namespaces", json=namespace).raise_for_status()

    def apply(self, verb, *layers):
        return self._helm.run(
            verb, "tidegate", CHART, "-n", self.namespace, values=merged(IMAGE, *layers)
        )

    def attempt(self, verb, *arguments, values=None, job_ends="Succeeded"):
        """Run Helm, and end each pod of a hook as a kubelet would. Gives their containers too."""
        hooks = {}

        def has_ended():
            for name, pod in self.pods("weights", "load", "unload").items():
                if pod["status"]["phase"] == "Pending":
                    hooks[name] = pod["spec"]["containers"][0]
                    self._set_status(name, {"phase": job_ends})
            return wait([running], timeout=0.1).done  # or listing pods would take a core

        command = [verb, "tidegate", *arguments, "-n", self.namespace]
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(self._helm.attempt, *command, values=values)
            wait_for(has_ended, 90)
        return running.result(), list(hooks.values())

    def run(self, verb, *arguments, values=None):
        done, hooks = self.attempt(verb, *arguments, values=values)
        assert done.returncode == 0, done.stdout + done.stderr
        return hooks

    def scale(self, component, replicas, manager):
        """As an autoscaler or `kubectl scale` does."""
        self.api.patch(
            self.path("deployments", f"tidegate-{component}", "scale"),
            json={"spec": {"replicas": replicas}},
            params={"fieldManager": manager},
            headers={"content-type": "application/merge-patch+json"},
        ).raise_for_status()

    def replicas(self, component):
        return self.get("deployments", f"tidegate-{component}")["spec"]["replicas"]

    def uninstall(self):
        return self._helm.run("uninstall", "tidegate", "-n", self.namespace)

    def path(self, plural, *rest):
        return "/".join(
            ["", _GROUPS.get(plural, "api/v1"), "namespaces", self.namespace, plural, *rest]
        )

    def get(self, plural, name):
        return self.api.get(self.path(plural, name)).raise_for_status().json()

    def list(self, plural, selector="app.kubernetes.io/name=tidegate"):
        return (
            self.api.get(self.path(plural), params={"labelSelector": selector})
            .raise_for_status()
            .json()["items"]
        )

    def pods(self, *components):
        pods = self.list("pods", f"app.kubernetes.io/component in ({','.join(components)})")
        return {
            pod["metadata"]["name"]: pod
            for pod in pods
            if "deletionTimestamp" not in pod["metadata"]
        }

    def report(self, component, ready):
        """Schedule the component's pods and report as a kubelet would. The address is unused."""
        status = {
            "phase": "Running",
            "podIP": "192.0.2.1",
            "conditions": [{"type": "Ready", "status": str(ready)}],
        }
        for name, pod in self.pods(component).items():
            if "nodeName" not in pod["spec"]:
                binding = {"metadata": {"name": name}, "target": {"kind": "Node", "name": "node"}}
                self.api.post(self.path("pods", name, "binding"), json=binding)
            self._set_status(name, status)

    def _set_status(self, pod, status):
        reply = self.api.patch(
            self.path("pods", pod, "status"),
            json={"status": status},
            headers={"content-type": "application/merge-patch+json"},
        )
        assert reply.status_code in (200, 404), reply.text  # a rollout may have just deleted it

    def endpoints(self, service):
        """The pods that the Service sends traffic to."""
        subsets = self.api.get(self.path("endpoints", service)).json().get("subsets", [])
        return {
            address["targetRef"]["name"]
            for subset in subsets
            for address in subset.get("addresses", [])
        }

    def evict(self, pod):
        """What a node drain asks for. False if a budget refuses."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        reply = self.api.post(self.path("pods", pod, "eviction"), json=eviction)
        assert reply.status_code in (201, 429), reply.text
        return reply.status_code == 201
