"""`pdloop explain`, which asks a running cluster what it is short of."""

import json
from urllib.parse import urlencode

from pdloop.cli.asking import ask


def explain_cluster(url: str, api_key: str | None, seconds: float, as_json: bool) -> None:
    found = ask(url, api_key, f"/cluster/explain?{urlencode({'seconds': seconds})}")
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(f"First tokens in the last {found['seconds']:g} s: {found['requests']}")
    means = found["mean_seconds"]
    for phase, mean_s in means.items():
        print(f"  {phase:<9}{mean_s:9.3f} s{mean_s / (sum(means.values()) or 1):6.0%}")
    print(*filter(None, (found["verdict"], found["advice"])), sep="\n")
