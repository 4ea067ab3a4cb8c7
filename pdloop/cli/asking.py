"""One request to a running cluster, for the commands that need no more."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from pdloop.client.blocking import BlockingClient
from stage.api import SetupError


def ask(url: str, api_key: str | None, path: str, body: Mapping[str, Any] | None = None) -> Any:
    """Return the cluster's answer. A refusal or a failure ends the command with its message."""
    with closing(BlockingClient(url, api_key)) as client:
        try:
            return client.request(path, body)
        except (ValueError, RuntimeError) as error:
            raise SetupError(str(error)) from None
