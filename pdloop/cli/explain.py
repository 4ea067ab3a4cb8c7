"""`pdloop explain`, which asks a running cluster what it is short of."""

import json
from contextlib import closing
from urllib.parse import urlencode

from pdloop.client.blocking import BlockingClient
from stage.api import SetupError


def explain_cluster(url: str, api_key: str | None, seconds: float, as_json: bool) -> None:
    with closing(BlockingClient(url, api_key)) as client:
        try:
            found = client.request(f"/cluster/explain?{urlencode({'seconds': seconds})}")
        except (ValueError, RuntimeError) as error:
            raise SetupError(str(error)) from None
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(f"First tokens in the last {found['seconds']:g} s: {found['requests']}")
    means = found["mean_seconds"]
    for phase, mean_s in means.items():
        print(f"  {phase:<9}{mean_s:9.3f} s{mean_s / (sum(means.values()) or 1):6.0%}")
    print(*filter(None, (found["verdict"], found["advice"])), sep="\n")
