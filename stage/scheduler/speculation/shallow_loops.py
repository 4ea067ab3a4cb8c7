"""Self-speculation: a looped model drafts with its first few loops, and verifies with the rest."""

from stage.scheduler.batch import CodaPurpose, Operation, Pass
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.sequence import Sequence
from stage.scheduler.speculation.uniform import StepTime, UniformProposer, rows_at
from stage.settings import StageSettings


class ShallowLoops(UniformProposer):
    def __init__(self, settings: StageSettings, cost_model: CostModel) -> None:
        super().__init__(settings, cost_model)
        self._draft_loops = settings.draft_loops or cost_model.loops // 2

    def round_s(self, drafts: int, step_s: StepTime) -> float:
        costs, loops = self._cost_model.costs_of_drafts, self._cost_model.loops
        drafting_s = (drafts + 1) * step_s(self._draft_loops, 1) - costs.coda
        return drafting_s + step_s(loops - self._draft_loops, drafts + 1)

    def propose(self, sequences: list[Sequence]) -> list[Pass]:
        """Run each token and draft through the first loops, whose KV ignores the deeper ones.

        A sequence without drafts comes along for its one token, and so stays in step.
        """
        if not (most := max((sequence.num_drafts for sequence in sequences), default=0)):
            return []
        passes = []
        for step in range(most + 1):
            fed = [sequence for sequence in sequences if step <= sequence.num_drafts]
            if step:
                passes.append(Pass(Operation.PRELUDE, rows_at(fed, step, 0)))
            for depth in range(self._draft_loops):
                passes.append(Pass(Operation.RECURRENT, rows_at(fed, step, depth)))
            if guessing := [sequence for sequence in fed if step < sequence.num_drafts]:
                shallow = rows_at(guessing, step, self._draft_loops)
                passes.append(Pass(Operation.CODA, shallow, CodaPurpose.DRAFT))
        for sequence in sequences:
            sequence.depth = self._draft_loops
        return passes
