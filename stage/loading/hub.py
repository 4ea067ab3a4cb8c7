"""Fetching a model's files from the Hugging Face hub, or finding them in its cache."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from stage.api import SetupError

Headers = dict[str, tuple[str, tuple[int, ...]]]  # each tensor's type and shape, by its name


class _BarIfSlow(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None

    def fetch(self, revision: str | None, names: Sequence[str]) -> Path:
        """Fetch those of these files that exist. The folder is named after its commit."""
        options: dict[str, Any] = {"revision": revision, "tqdm_class": _BarIfSlow}
        try:
            patterns = list(map(glob.escape, names))
            return Path(snapshot_download(self.name, allow_patterns=patterns, **options))
        except Exception as error:  # the hub's client passes on its HTTP library's errors too
            raise SetupError(self._explain(error)) from None

    def read_headers(self, commit: str, names: Sequence[str]) -> Headers | None:
        """Read the start of each weight file, or return None if the hub does not allow that."""
        with suppress(Exception):  # the download that follows will report any real fault
            files = (parse_safetensors_file_metadata(self.name, n, revision=commit) for n in names)
            tensors = (each for file in files for each in file.tensors.items())
            return {name: (info.dtype, tuple(info.shape)) for name, info in tensors}
        return None

    def _explain(self, error: BaseException) -> str:
        causes = [error]
        while cause := causes[-1].__cause__:
            causes.append(cause)

        def is_from(*kinds: type) -> bool:
            return any(isinstance(each, kinds) for each in causes)

        model = f"the model {self.name:.200}"
        if is_from(errors.GatedRepoError):
            return (
                f"{model} is gated; accept its terms at {constants.ENDPOINT}/{self.name}, "
                "and set HF_TOKEN to a token of that account"
            )
        if is_from(errors.RevisionNotFoundError):
            return f"{model} has no revision {self.revision or 'main'}; check --revision"
        if is_from(errors.RepositoryNotFoundError, errors.HFValidationError):
            return (
                f"{model} is no folder, and was not found on the hub; "
                "check its name, or set HF_TOKEN if it is private"
            )
        if is_from(errors.OfflineModeIsEnabled):
            return (
                f"{model} is not all in the cache, and HF_HUB_OFFLINE is set; "
                "check its name, or unset that"
            )
        cause_text = str(causes[min(1, len(causes) - 1)]).strip().partition("\n")[0]
        if is_from(errors.HfHubHTTPError) or not is_from(errors.LocalEntryNotFoundError):
            return f"{model} could not be downloaded ({cause_text}); mend that and try again"
        return (
            f"{model} is not all in the cache, and the hub cannot be reached ({cause_text}); "
            "check your network, or give a folder"
        )
