"""One run of a recipe, with an empty environment and in a namespace that has only loopback."""

import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from scripts.agents.agents import AGENTS
from scripts.agents.recipes import read_recipe
from scripts.agents.recorder import Exchange, record
from scripts.agents.tasks import Task
from tests.support.serving.hosts import hosts

_TIME_LIMIT = "10m"


@dataclass(frozen=True)
class Run:
    status: int
    output: str
    exchanges: list[Exchange]


def run_task(task: Task, url: str, packages: Path, folder: Path) -> Run:
    """Leave the agent's home, its output, and each request and reply in `folder`."""
    recipe, home = read_recipe(AGENTS[task.agent].title), folder / "home"
    project = home / "project"
    subprocess.run(["git", "init", "--quiet", project], check=True)
    (home / "node_modules").symlink_to(packages)
    files = task.files() | {name: text.encode() for name, text in recipe.files.items()}
    for name, content in files.items():
        path = project / name.replace("~", str(home))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    search_path = f"{packages}/.bin:{Path(shutil.which('node')).parent}:/usr/bin:/bin"
    command = ["env", "-i", f"HOME={home}", f"PATH={search_path}", "timeout", _TIME_LIMIT]
    command += ["bash", "-ec", recipe.commands_for(task.request)]
    with (
        hosts(1) as (host,),
        record(host, url) as exchanges,
        (folder / "stdout").open("w") as stdout,
        (folder / "stderr").open("w") as stderr,
    ):
        streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
        status = subprocess.run([*host.prefix, *command], cwd=project, **streams).returncode
    for number, exchange in enumerate(exchanges):
        (folder / f"{number:02}.request").write_text(exchange.request)
        (folder / f"{number:02}.reply").write_bytes(exchange.reply)
    return Run(status, (folder / "stdout").read_text(), exchanges)
