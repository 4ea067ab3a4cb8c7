"""How likely it is that a request is what makes its workers fail."""

from dataclasses import dataclass

_PROBATION_TOKENS = 1, 4, 16, 64, 256  # after a request's first lost worker, its second, and so on
_MAX_EXCUSES = 8  # a worker may die before it can say what it has started, and that must end too


@dataclass(slots=True)
class Suspicion:
    """A request that loses a worker is a suspect until it has made some more tokens.

    It takes more tokens after each loss, so that one which kills its worker a little after each
    resume is soon the only suspect there when that happens. A bystander is cleared.
    """

    is_suspect: bool = False
    crashes: int = 0  # workers that it has lost since its last token
    suspect_crashes: int = 0  # those lost after a token, but before it was cleared
    _losses: int = 0
    _excuses: int = 0  # workers that it has lost while queued, since its last token
    _tokens_to_clear: int = 0

    @property
    def weight(self) -> int:
        return self.crashes + self.suspect_crashes

    def record_crash(self, *, was_queued: bool = False) -> None:
        """Count a lost worker, unless the request was still in that worker's queue."""
        if was_queued and self._excuses < _MAX_EXCUSES:
            self._excuses += 1
            return
        self.suspect_crashes += self.is_suspect and not self.crashes
        self.is_suspect, self.crashes = True, self.crashes + 1
        self._tokens_to_clear = _PROBATION_TOKENS[min(self._losses, len(_PROBATION_TOKENS) - 1)]
        self._losses += self.crashes == 1

    def record_token(self) -> None:
        """Count a token of a suspect."""
        self.crashes, self._tokens_to_clear = 0, self._tokens_to_clear - 1
        self._excuses = 0
        if not self._tokens_to_clear:
            self.is_suspect, self.suspect_crashes = False, 0
