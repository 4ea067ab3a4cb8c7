"""Which rank reads which heads, and in how many pieces."""

from itertools import product
from unittest import mock

import pytest
import torch

from pd.handoff.rank_reader import RankReader, find_sources
from stage.cache.layout import shard_heads
from stage.collectives import PageCut, Partition

PAIRS = list(product([1, 2, 4, 8], repeat=2))


@pytest.mark.parametrize("shards", [1, 2, 8])
def test_each_rank_reads_exactly_its_own_shards_and_repeated_ones_spread_the_load(shards):
    for prefill, decode in PAIRS:
        used = set()
        for partition in (Partition(rank, decode) for rank in range(decode)):
            found = {}
            for rank, theirs, ours in find_sources(PageCut(shards), partition, prefill):
                held = Partition(rank, prefill).of(shards)
                found |= {place: held[index] for index, place in zip(theirs, ours, strict=True)}
                used.add(rank)
            assert found == dict(enumerate(partition.of(shards)))
        assert len(used) == min(prefill, max(decode, shards))


@pytest.mark.parametrize(("prefill", "decode"), PAIRS)
def test_a_page_takes_one_descriptor_for_each_rank_that_it_comes_from(prefill, decode):
    def reader(partition):
        pages = torch.zeros(8, len(partition.of(8)), 30, 2, 16, 4)
        return RankReader("w", {"pages": pages, "rows": torch.zeros(8, 4)}, partition, PageCut(8))

    with mock.patch("nixl.nixl_agent") as agent:
        ours = reader(Partition(0, decode))
        ours.add_peer("p", [reader(Partition(rank, prefill)).agent_info for rank in range(prefill)])
    ours.read("p", "pages", [5, 1, 3], [2, 6, 4])
    local = [call.args[0] for call in agent.return_value.get_xfer_descs.call_args_list[::2]]
    assert [len(each) for each in local] == [3] * max(1, prefill // decode)
    assert sum(each[:, 1].sum() for each in local) == 3 * ours.page_bytes


@pytest.mark.parametrize(
    ("kv_heads", "degrees", "heads"),
    [(8, [1, 1], 8), (8, [2, 2], 4), (8, [1, 4], 2), (2, [1, 4], 1), (12, [2, 3], 2)],
)
def test_a_shard_is_as_wide_as_the_degrees_allow(kv_heads, degrees, heads):
    assert shard_heads(kv_heads, degrees) == heads
