"""What a release offered keeps working, and what users stored with it still opens.

The files beside this one were made by the release that they name. Never edit them.
"""

import json
from pathlib import Path

import msgspec
import pytest
import yaml

from pd import config
from pdloop.bench import plot, report, result
from pdloop.sweep import report as sweep_report
from pdloop.sweep import result as sweep_result
from tests.compatibility.surface import public_names
from tests.support import ROOT

# Names that were changed on purpose, each with words of its upgrade step in the changelog.
CHANGED = {
    "POST /v1/chat/completions takes separate_reasoning = False": (
        "send `separate_reasoning: false`"
    ),
    "POST /v1/responses takes store = False": "send `store: false`",
}


def saved(pattern):
    paths = sorted(Path(__file__).parent.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


def assert_holds(now, stored):
    """A later release may add keys, but it keeps each stored one with its value."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(now[key], value)
    elif isinstance(stored, list):
        for ours, theirs in zip(now, stored, strict=True):
            assert_holds(ours, theirs)
    else:
        assert now == stored


@saved("public-names-*.txt")
def test_every_public_name_of_a_release_is_still_offered(path, server):
    changelog = (ROOT / "CHANGELOG.md").read_text()
    announced = {name for name, step in CHANGED.items() if step in changelog}
    assert sorted(set(path.read_text().splitlines()) - public_names(server) - announced) == []


@saved("config-*.yaml")
def test_a_config_file_with_every_key_of_a_release_loads_whole(path, monkeypatch):
    secrets = "api_key", "admin_key"
    for name in secrets:
        monkeypatch.delenv(f"PDLOOP_{name.upper()}", raising=False)
    loaded = config.load(path, {})
    described = loaded.describe() | {name: getattr(loaded.router, name) for name in secrets}
    assert_holds(described, yaml.safe_load(path.read_text()))


@saved("result-*.json")
def test_a_benchmark_result_of_a_release_opens_whole_and_can_be_reported_and_plotted(path):
    loaded = result.load(path)
    assert_holds(msgspec.to_builtins(loaded), json.loads(path.read_text()))
    assert f"{loaded.summary.completed} completed" in report.report(loaded)
    assert plot.points([loaded])[0].rates == [loaded.summary.requests_per_s]


@saved("sweep-*.json")
def test_a_sweep_of_a_release_opens_whole_and_can_be_reported_and_plotted(path, tmp_path):
    loaded = msgspec.json.decode(path.read_bytes(), type=sweep_result.SweepResult)
    assert_holds(msgspec.to_builtins(loaded), json.loads(path.read_text()))
    assert loaded.format == sweep_result.FORMAT and loaded.version <= sweep_result.VERSION
    assert all(row.label in sweep_report.report(loaded) for row in loaded.rows)
    sweep_report.plot(loaded, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
