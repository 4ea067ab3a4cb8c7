"""The files of deploy/ pass their own tools, and name only what a server really has."""

import json
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pd import config
from router.monitoring.routes import OPEN_PATHS
from tests.support import ROOT

DEPLOY = ROOT / "deploy"
MANIFESTS = {m["kind"]: m for m in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
ALERTS = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
DASHBOARD_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def test_every_metric_and_label_that_is_queried_exists(server):
    server.complete([1])
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels = {sample.name: sample.labels for family in families for sample in family.samples}
    for query in [*DASHBOARD_QUERIES, *(alert["expr"] for alert in ALERTS)]:
        named = re.findall(r"(pdloop_\w+)(?:\{(.*?)\})?", query)
        assert named
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, matchers in named:
            used = grouped | set(re.findall(r"(\w+)=", matchers))
            assert used <= {"instance", *labels[name]}, query


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the path")
def test_prometheus_reads_the_alerts_and_the_dashboards_queries(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in DASHBOARD_QUERIES]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    files = DEPLOY / "alerts.yaml", tmp_path / "rules.yaml"
    subprocess.run(["promtool", "check", "rules", *files], check=True)


def test_the_container_file_copies_every_package():
    copied = re.findall(r"^COPY (.*) \S+$", (DEPLOY / "Containerfile").read_text(), re.M)
    names = set(" ".join(copied).split())
    assert all((ROOT / name).exists() for name in names)
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"tests"} <= names


@pytest.mark.parametrize("kind", MANIFESTS)
def test_each_manifest_fits_the_schema_of_kubernetes(kind):
    kubernetes_validate.validate(MANIFESTS[kind], "1.32", strict=True)


def test_a_pod_is_probed_without_a_key_and_has_time_to_drain(tmp_path):
    (file := tmp_path / "config.yaml").write_text(MANIFESTS["ConfigMap"]["data"]["config.yaml"])
    pod = MANIFESTS["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    drain_s = config.load(file, {}).cluster.drain_timeout_s
    assert pause_s + drain_s < pod["terminationGracePeriodSeconds"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
    assert {probe["httpGet"]["path"] for probe in probes} <= OPEN_PATHS
