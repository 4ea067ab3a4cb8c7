"""Choosing the workers for a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.fleet import Role, Worker


@dataclass(frozen=True)
class Route:
    """A request runs whole when both are the same worker."""

    prefill: Worker
    decode: Worker

    @property
    def is_split(self) -> bool:
        return self.prefill is not self.decode


def split(workers: Sequence[Worker]) -> Route:
    """The decoder with the fewest streams, and the prefill worker with the shortest backlog.

    A `both` worker computes its own prompts, and so does any worker while the other role is empty.
    """
    prefills = [worker for worker in workers if worker.role is Role.PREFILL]
    decoders = [worker for worker in workers if worker.role is not Role.PREFILL]
    decode = min(decoders or prefills, key=lambda worker: worker.streams)
    if decode.role is not Role.DECODE or not prefills:
        return Route(decode, decode)
    return Route(min(prefills, key=lambda worker: worker.prompt_tokens), decode)
