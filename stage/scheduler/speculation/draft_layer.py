"""Drafts from a checkpoint's layer for multi-token prediction (MTP)."""

from stage.scheduler.batch import CodaPurpose, Operation, Pass
from stage.scheduler.sequence import Sequence
from stage.scheduler.speculation.uniform import StepTime, UniformProposer, rows_at


class DraftLayerProposer(UniformProposer):
    """The runner runs that layer in every coda, so each draft takes one coda."""

    def round_s(self, drafts: int, step_s: StepTime) -> float:
        return drafts * self._cost_model.costs_of_drafts.coda + step_s(1, drafts + 1)

    def propose(self, sequences: list[Sequence]) -> list[Pass]:
        """Guess token after token, and then embed the round's, whose states the guesses used."""
        passes, fed = [], rows_at([each for each in sequences if each.num_drafts], 0, 0)
        for step in range(max((each.num_drafts for each in sequences), default=0)):
            guessing = [each for each in sequences if step < each.num_drafts]
            passes.append(Pass(Operation.CODA, rows_at(guessing, step, 0), CodaPurpose.DRAFT))
            fed += rows_at(guessing, step + 1, 0)
        return [*passes, Pass(Operation.PRELUDE, fed)] if passes else []
