"""What workers ask of Ray, and what they are told when it is not there."""

from types import SimpleNamespace

import pytest

from pd.config import ClusterSettings
from pd.launchers.ray import needs, shortage
from pd.launchers.ray_actor import memory_share

GIB = 2**30


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({"ray": "auto"}, 0, {"CPU": 1}),
        ({"ray": "auto", "worker_cpus": 1.5, "decode": 5}, 2, {"CPU": 2, "GPU": 1}),
        ({"ray": "local"}, 4, {"CPU": 0.25, "GPU": 1}),
        ({"ray": "local", "decode": 4}, 2, {"CPU": 0.25, "GPU": 0.33}),
        ({"ray": "local", "worker_gpus": 0.5}, 2, {"CPU": 0.25, "GPU": 0.5}),
        ({"ray": "auto", "decode_tp": 4, "worker_cpus": 0.4}, 8, {"CPU": 2, "GPU": 4}),
        ({"ray": "local", "decode_tp": 2, "worker_gpus": 0.5}, 4, {"CPU": 0.25, "GPU": 2}),
    ],
)
def test_a_worker_reserves_amounts_that_ray_allows(settings, gpus, expected):
    cluster = ClusterSettings(**{"prefill": 1, "decode": 1, "both": 0} | settings)
    assert needs(cluster, bool(gpus), {"GPU": gpus}, cluster.degree("decode")) == expected


@pytest.mark.parametrize(
    ("has", "free", "cause", "advice"),
    [
        ({"CPU": 8}, {"CPU": 8}, "GPU is missing (free: 8 of 8 CPU, 0 of 0 GPU)", "; add a node"),
        ({"CPU": 8, "GPU": 1}, {"CPU": 6}, "GPU is missing", "or lower cluster.worker_gpus"),
        ({"CPU": 8, "GPU": 2}, {"CPU": 2, "GPU": 1}, "no one node", "cpus or cluster.worker_gpus"),
    ],
)
def test_a_shortage_names_the_resource_and_only_what_could_help(has, free, cause, advice):
    message = shortage({"CPU": 2, "GPU": 1}, has, free, 30)
    assert cause in message and message.endswith(advice)


@pytest.mark.parametrize(
    ("workers", "cpus", "gpu_sharers", "gib"), [(2, 1, 0, 32), (99, 4, 0, 16), (99, 1, 1, 32)]
)
def test_a_nodes_memory_is_divided_among_the_most_workers_that_may_run_there(
    workers, cpus, gpu_sharers, gib
):
    remote = SimpleNamespace(ranks=workers, cpus=cpus, gpu_sharers=gpu_sharers)
    assert memory_share(remote, {"CPU": 16, "GPU": 2, "memory": 64 * GIB}) == gib * GIB


def test_workers_of_one_rank_divide_the_gpus_that_groups_leave():
    cluster = ClusterSettings(prefill=2, decode_tp=2, ray="local")
    assert [needs(cluster, True, {"GPU": 3}, degree)["GPU"] for degree in (1, 2)] == [0.5, 2]
