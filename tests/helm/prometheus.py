"""A real Prometheus on loopback, given the ServiceMonitors and rules as the operator would."""

import copy

import httpx
import yaml

from loadtest.harness.processes import Process, free_port, is_listening
from loadtest.harness.waiting import wait_for
from tests.helm.chart import selects
from tests.helm.pods import ADDRESS, port_of
from tests.helm.programs import program

ALERT_DELAY = "2s"


def _scrape_config(manifests, monitor):
    selector = monitor["spec"]["selector"]["matchLabels"]
    (endpoint,) = monitor["spec"]["endpoints"]
    (service,) = (service for service in manifests.of_kind("Service") if selects(selector, service))
    (target,) = (
        port["targetPort"] for port in service["spec"]["ports"] if port["name"] == endpoint["port"]
    )
    pods = [
        name for name, pod in manifests.pods().items() if selects(service["spec"]["selector"], pod)
    ]
    return {
        "job_name": service["metadata"]["name"],
        "metrics_path": endpoint["path"],
        "params": endpoint.get("params", {}),
        "static_configs": [
            {
                "targets": [
                    f"{ADDRESS}:{port_of(manifests.container(pod), target)}" for pod in pods
                ],
                "labels": {"namespace": service["metadata"]["namespace"]},
            }
        ],
    }


class Prometheus:
    """An alert fires here after `ALERT_DELAY`, where the chart's rules wait for minutes."""

    def __init__(self, manifests, folder):
        rules = copy.deepcopy(manifests.one("PrometheusRule", "tidegate")["spec"])
        for group in rules["groups"]:
            for rule in group["rules"]:
                if "for" in rule:
                    rule["for"] = ALERT_DELAY
        (folder / "rules.yaml").write_text(yaml.safe_dump(rules))
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [
                _scrape_config(manifests, monitor)
                for monitor in manifests.of_kind("ServiceMonitor")
            ],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        self._port = free_port()
        command = [
            program("prometheus"),
            f"--config.file={folder / 'prometheus.yaml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={ADDRESS}:{self._port}",
        ]
        self._process = Process(command, folder / "prometheus.log")
        self._http = httpx.Client(
            base_url=f"http://{ADDRESS}:{self._port}", timeout=30, trust_env=False
        )

    def wait_until_ready(self):
        wait_for(
            lambda: is_listening(self._port) and self._http.get("/-/ready").is_success,
            60,
            self._process.output,
        )

    def values(self, query):
        reply = self._http.get("/api/v1/query", params={"query": query})
        assert reply.status_code == 200, f"{query}: {reply.text}"
        return [float(series["value"][1]) for series in reply.json()["data"]["result"]]

    def wait_for_series(self, query):
        """Gives their values. A scrape that times out hides its series until the next one."""
        return wait_for(lambda: self.values(query), describe=lambda: query)

    def active_alerts(self):
        """Pending or firing."""
        return {
            alert["labels"]["alertname"]
            for alert in self._http.get("/api/v1/alerts").json()["data"]["alerts"]
        }

    def firing_alerts(self):
        alerts = self._http.get("/api/v1/alerts").json()["data"]["alerts"]
        return {alert["labels"]["alertname"] for alert in alerts if alert["state"] == "firing"}

    def fleets_alerted(self, name):
        alerts = self._http.get("/api/v1/alerts").json()["data"]["alerts"]
        return [each["labels"]["fleet"] for each in alerts if each["labels"]["alertname"] == name]

    def close(self):
        self._process.kill()
        self._http.close()
