"""Gives the vision tower to one frame at a time, and cuts its work into pieces.

The runner has room for one frame. A sequence owns that room from when it comes to a frame until its
last chunk with that frame's tokens has been submitted. No request carries pixels, so those of a
frame that is cached are never sent: the engine's owner fetches what `missing` lists.
"""

from stage.api import Frame, Request
from stage.scheduler.batch import FramePiece, Operation, Pass, Span
from stage.scheduler.profile import TowerProfile
from stage.scheduler.queues import WorkQueues
from stage.scheduler.sequence import Sequence, Wait


class Encoder:
    def __init__(self, tower: TowerProfile, queues: WorkQueues) -> None:
        self.owner: Sequence | None = None
        self.num_encoded = 0
        self._tower, self._queues = tower, queues
        self._frame = Frame(b"", 0, 0, 0)  # that the runner has, or is encoding
        self._step = self._done = 0  # that frame's next step, and its tokens that have taken it
        self._pixels: dict[bytes, bytes] = {}  # by the hashes of their frames

    @property
    def missing(self) -> list[tuple[Request, int]]:
        """The frames whose pixels are needed now or next, as indices into a request's media."""
        if not self.owner:
            return []
        request = self.owner.request
        return [
            (request, at) for at in self._upcoming if request.media[at].hash not in self._pixels
        ]

    def receive(self, frame_hash: bytes, pixels: bytes) -> None:
        if any(request.media[at].hash == frame_hash for request, at in self.missing):
            self._pixels[frame_hash] = pixels
            self._wake()

    def admits(self, sequence: Sequence) -> bool:
        """Return whether a prompt can go on. If it cannot, it waits until that may have changed."""
        if not (frame := sequence.frame):
            return True
        owner = self.owner or sequence
        if owner is sequence or sequence.request.priority < owner.request.priority:
            if frame.hash != self._frame.hash:
                self._step = self._done = 0
            self.owner, self._frame = sequence, frame
            needed = {sequence.request.media[at].hash for at in self._upcoming}
            self._pixels = {key: self._pixels[key] for key in needed & self._pixels.keys()}
            if self._step or frame.hash in self._pixels:
                return True
        self._queues.move(sequence, Wait.ENCODER)
        return False

    def has_work_for(self, sequence: Sequence) -> bool:
        return self.owner is sequence and self._step < self._tower.steps and bool(sequence.frame)

    def cut_pieces(self, rows: float) -> list[Pass]:
        """Return the owner's next passes, which take about as long as so many rows of a prompt."""
        assert self.owner is not None
        frame, steps, passes = self._frame, self._tower.steps, list[Pass]()
        token_cost = frame.cost / frame.length / steps
        while self._step < steps:
            count = min(frame.length - self._done, self._tower.piece_tokens)
            if count * token_cost > rows:
                if passes:
                    break
                count = max(1, int(rows / token_cost))
            span = Span(self.owner.view, self._done, self._done + count, self._step)
            pixels = b"" if self._step else self._pixels[frame.hash]
            piece = FramePiece(frame, pixels, count * token_cost)
            passes.append(Pass(Operation.ENCODE, [span], piece=piece))
            rows, self._done = rows - piece.cost, span.stop % frame.length
            self._step += not self._done
        self.num_encoded += self._step == steps
        return passes

    def on_chunk(self, sequence: Sequence) -> None:
        if sequence.num_computed >= self._frame.stop:
            self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        """Let others have the tower. What it holds stays, for any frame with the same pixels."""
        if self.owner is sequence:
            self.owner = None
            self._wake()

    @property
    def _upcoming(self) -> list[int]:
        """The indices of the owner's frame and its next, unless the tower has taken them in."""
        assert self.owner is not None
        media, own = self.owner.request.media, self._frame
        indices = range(len(media))[(first := media.index(own)) : first + 2]
        return [at for at in indices if not (self._step and media[at].hash == own.hash)]

    def _wake(self) -> None:
        for sequence in list(self._queues[Wait.ENCODER]):
            self._queues.advance(sequence)
