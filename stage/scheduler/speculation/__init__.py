"""Speculative decoding: a token takes drafts of its successors through the model with it.

Such a *round* waits in the same queues as a plain token, and so shares its batches. An output's
noise depends only on the seed and the position, so one rule verifies greedy and sampled requests
alike: drafts are kept for as long as they equal the outputs.
"""

from typing import Protocol

from stage.api import Token
from stage.scheduler.batch import Pass
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.queues import WorkQueues
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.sequence import Sequence
from stage.scheduler.speculation.draft_layer import DraftLayerProposer
from stage.scheduler.speculation.lookup import PromptLookup
from stage.scheduler.speculation.shallow_loops import ShallowLoops
from stage.settings import StageSettings


class Proposer(Protocol):
    """A proposer is a source of drafts."""

    def plan(self, sequences: list[Sequence], streams: int, others: int) -> list[int]:
        """Return the number of drafts that pays best for each sequence.

        `streams` running sequences may draft, these among them, and `others` may not.
        """

    def propose(self, sequences: list[Sequence]) -> list[Pass]:
        """Fill in each sequence's `drafts`, or return the passes that will, after its prelude."""

    def observe(self, drafted: int, accepted: int) -> None:
        """Learn how a round went. A plain token is a round without drafts."""


class Speculator:
    def __init__(
        self,
        settings: StageSettings,
        queues: WorkQueues,
        kv_cache: KVCacheManager,
        cost_model: CostModel,
    ) -> None:
        self.drafted = self.accepted = 0
        self.proposer: Proposer | None = None
        if settings.speculate and settings.proposer == "mtp":
            self.proposer = DraftLayerProposer(settings, cost_model)
        elif settings.speculate:
            is_shallow = settings.drafts_with_loops(cost_model.loops)
            self.proposer = (ShallowLoops if is_shallow else PromptLookup)(settings, cost_model)
        self._budget, self._queues, self._kv_cache = settings.token_budget, queues, kv_cache

    def draft(self, starting: list[Sequence]) -> list[Pass]:
        """Give drafts to the tokens that are starting, as far as the batch and the pages allow."""
        if not self.proposer:
            return []
        others, room = self._queues.early_exiting, self._budget - len(starting)
        sequences = [sequence for sequence in starting if sequence not in others]
        planned = self.proposer.plan(
            sequences, len(self._queues.running) - len(others), len(others)
        )
        for sequence, wanted in zip(sequences, planned, strict=True):
            following = sequence.num_computed + 1
            drafts = min(wanted, room, sequence.max_kv_len - following)
            if drafts and self._kv_cache.grow(sequence, following + drafts):
                if states := self._kv_cache.states:
                    drafts = states.room_for_drafts(sequence, drafts)
                sequence.num_drafts, room = drafts, room - drafts
        return self.proposer.propose(sequences)

    def verify(self, drafts: list[int], outputs: list[Token | None]) -> list[Token | None]:
        """Return the outputs up to and including the first that differs from its draft."""
        accepted = 0
        for draft, output in zip(drafts, outputs, strict=False):
            if not (output and draft == output.id):
                break
            accepted += 1
        self.drafted += len(drafts)
        self.accepted += accepted
        if self.proposer:
            self.proposer.observe(len(drafts), accepted)
        return outputs[: accepted + 1]
