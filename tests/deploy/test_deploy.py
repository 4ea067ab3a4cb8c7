"""The files of deploy/ pass their own tools, and name only what a server really has."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from pd import config
from router.monitoring.routes import OPEN_PATHS
from stage.kernels.disk_cache import cache_home
from tests.support import ROOT

DEPLOY = ROOT / "deploy"
MANIFESTS = {m["kind"]: m for m in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())}
POD = MANIFESTS["StatefulSet"]["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
MOUNTS = {mount["mountPath"]: mount["name"] for mount in CONTAINER["volumeMounts"]}
CONTAINERFILE = (DEPLOY / "Containerfile").read_text()
IMAGE_ENVIRONMENT = dict(
    pair.split("=")
    for line in re.findall(r"^ENV (.*)", CONTAINERFILE, re.M)
    for pair in line.split()
)
ALERTS = yaml.safe_load((DEPLOY / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
DASHBOARD_QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
SCALING = yaml.safe_load((DEPLOY / "keda.yaml").read_text())["spec"]
QUERIES = DASHBOARD_QUERIES + [each["metadata"]["query"] for each in SCALING["triggers"]]


def test_every_metric_and_label_that_is_queried_exists(server):
    server.complete([1])
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    labels = {sample.name: sample.labels for family in families for sample in family.samples}
    for query in [*QUERIES, *(alert["expr"] for alert in ALERTS)]:
        named = re.findall(r"(pdloop_\w+)(?:\{(.*?)\})?", query)
        assert named
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        for name, matchers in named:
            used = grouped | set(re.findall(r"(\w+)=", matchers))
            assert used <= {"instance", *labels[name]}, query


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the path")
def test_prometheus_reads_the_alerts_and_the_dashboards_queries(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in QUERIES]
    rules = [{"record": f"query{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    files = DEPLOY / "alerts.yaml", tmp_path / "rules.yaml"
    subprocess.run(["promtool", "check", "rules", *files], check=True)


def test_keda_scales_the_stateful_set():
    target = SCALING["scaleTargetRef"]
    manifest = MANIFESTS[target["kind"]]
    assert (target["apiVersion"], target["name"]) == (
        manifest["apiVersion"],
        manifest["metadata"]["name"],
    )


def test_the_container_file_copies_every_package():
    copied = re.findall(r"^COPY (.*) \S+$", CONTAINERFILE, re.M)
    names = set(" ".join(copied).split())
    assert all((ROOT / name).exists() for name in names)
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"tests"} <= names


def test_the_image_finds_the_driver_where_gke_mounts_it_and_claims_no_gpu_by_itself():
    assert "/usr/local/nvidia/lib64" in IMAGE_ENVIRONMENT["LD_LIBRARY_PATH"].split(":")
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(IMAGE_ENVIRONMENT["PATH"].split(":"))
    assert {"compute", "utility"} <= set(IMAGE_ENVIRONMENT["NVIDIA_DRIVER_CAPABILITIES"].split(","))
    assert "NVIDIA_VISIBLE_DEVICES" not in IMAGE_ENVIRONMENT  # a pod would see its node's GPUs


def test_every_cache_outlives_its_pod(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", IMAGE_ENVIRONMENT["XDG_CACHE_HOME"])
    claims = MANIFESTS["StatefulSet"]["spec"]["volumeClaimTemplates"]
    claimed = {claim["metadata"]["name"] for claim in claims}
    kept = [path for path, name in MOUNTS.items() if name in claimed]
    for cache in (cache_home(), *map(IMAGE_ENVIRONMENT.get, ["HF_HOME", "TRITON_CACHE_DIR"])):
        assert any(map(Path(cache).is_relative_to, kept)), cache


def test_a_pod_has_the_shared_memory_that_the_manual_asks_for():
    (volume,) = (each for each in POD["volumes"] if each["name"] == MOUNTS["/dev/shm"])
    (gib,) = set(re.findall(r"--shm-size (\d+)g", (ROOT / "docs/production.md").read_text()))
    assert volume["emptyDir"] == {"medium": "Memory", "sizeLimit": f"{gib}Gi"}


@pytest.mark.parametrize("kind", MANIFESTS)
def test_each_manifest_fits_the_schema_of_kubernetes(kind):
    kubernetes_validate.validate(MANIFESTS[kind], "1.32", strict=True)


def test_a_pod_is_probed_without_a_key_and_has_time_to_drain(tmp_path):
    (file := tmp_path / "config.yaml").write_text(MANIFESTS["ConfigMap"]["data"]["config.yaml"])
    pause_s = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    drain_s = config.load(file, {}).cluster.drain_timeout_s
    assert pause_s + drain_s < POD["terminationGracePeriodSeconds"]
    probes = [CONTAINER[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness")]
    assert {probe["httpGet"]["path"] for probe in probes} <= OPEN_PATHS
