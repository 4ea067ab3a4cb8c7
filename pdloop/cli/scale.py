"""`pdloop scale`, which changes the workers of a running cluster."""

from rich.console import Console
from rich.table import Table

from pdloop.cli.asking import ask
from stage.api import SetupError

_COLUMNS = "id", "role", "state", "host", "pid"


def scale_cluster(url: str, api_key: str | None, **counts: int | None) -> None:
    if all(count is None for count in counts.values()):
        raise SetupError("nothing to change; give --prefill N, --decode N or --both N")
    with Console(stderr=True).status("scaling"):
        workers = ask(url, api_key, "/cluster/scale", counts)["workers"]
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    for worker in workers:
        worker["pid"] = " ".join(map(str, worker.get("pids") or [worker["pid"]]))
        table.add_row(*(str(worker[column]) for column in _COLUMNS))
    Console().print(table)
