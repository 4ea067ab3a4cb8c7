"""The interface through which a request's tokens are constrained. `pd.worker` implements it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]  # a bit for each token of the vocabulary, set if the token is allowed


class Grammar(Protocol):
    """A grammar follows one request's outputs, and says which tokens may come next.

    Its state is a function of those outputs, so it never has to move between workers.
    """

    @property
    def is_complete(self) -> bool:
        """Whether the outputs fit the grammar, and nothing can be added to them."""

    @property
    def error(self) -> str:
        """Why the grammar allows no token, or "" if it allows some."""

    def accept(self, token: int) -> None:
        """Move past an output."""

    def masks(self, drafts: Sequence[int]) -> list[Mask]:
        """Return the next token's mask, and then that after each draft until one is not allowed."""
