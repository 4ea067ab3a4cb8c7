"""Which rank reads which heads, and in how many pieces."""

from itertools import product
from unittest import mock

import pytest
import torch

from pd.handoff.rank_reader import RankReader, find_sources
from stage.collectives import Shard

PAIRS = list(product([1, 2, 4, 8], repeat=2))


@pytest.mark.parametrize("kv_heads", [1, 2, 8])
def test_each_rank_reads_exactly_its_own_heads_and_repeated_ones_spread_the_load(kv_heads):
    for prefill, decode in PAIRS:
        used = set()
        for shard in (Shard(rank, decode) for rank in range(decode)):
            found = {}
            for rank, theirs, ours in find_sources(kv_heads, shard, prefill):
                held = Shard(rank, prefill).of(kv_heads)
                found |= {place: held[index] for index, place in zip(theirs, ours, strict=True)}
                used.add(rank)
            assert found == dict(enumerate(shard.of(kv_heads)))
        assert len(used) == min(prefill, max(decode, kv_heads))


@pytest.mark.parametrize(("prefill", "decode"), PAIRS)
def test_a_page_takes_one_descriptor_for_each_rank_that_it_comes_from(prefill, decode):
    def reader(shard):
        pages = torch.zeros(8, len(shard.of(8)), 30, 2, 16, 4)
        return RankReader("w", {"pages": pages, "rows": torch.zeros(8, 4)}, shard, 8)

    with mock.patch("nixl.nixl_agent") as agent:
        ours = reader(Shard(0, decode))
        ours.add_peer("p", [reader(Shard(rank, prefill)).agent_info for rank in range(prefill)])
    ours.read("p", "pages", [5, 1, 3], [2, 6, 4])
    local = [call.args[0] for call in agent.return_value.get_xfer_descs.call_args_list[::2]]
    assert [len(each) for each in local] == [3] * max(1, prefill // decode)
    assert sum(each[:, 1].sum() for each in local) == 3 * ours.page_bytes
