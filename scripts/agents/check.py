"""Run the manual's recipe for each agent against a real cluster, and check what the agent did."""

import argparse
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from scripts.agents.agents import AGENTS
from scripts.agents.checkpoint import Rule, save_checkpoint
from scripts.agents.recipes import read_server_options
from scripts.agents.runner import run_task
from scripts.agents.tasks import Task, tasks_of
from scripts.agents.verdicts import find_faults, summary_requests
from tests.support.serving import cluster
from tests.support.serving.hosts import hosts


def passes(task: Task, url: str, packages: Path, folder: Path) -> bool:
    run = run_task(task, url, packages, folder / f"{task.agent}-{task.name}")
    faults = list(find_faults(task, run))
    counts = {
        "requests": len(run.exchanges),
        "refused": sum(each.is_too_long for each in run.exchanges),
        "summaries": len(summary_requests(task, run)),
        "longest prompt": max((each.prompt_tokens for each in run.exchanges), default=0),
    }
    figures = ", ".join(f"{name} {count}" for name, count in counts.items())
    verdict = f"{'FAILED' if faults else 'passed'} {task.agent} {task.name}: {figures}"
    print(verdict, *faults, sep="\n  ", file=sys.__stdout__, flush=True)
    return not faults


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that namespaces are removed
    options = read_server_options()
    context = int(options[options.index("--max-model-len") + 1])
    tasks = [task for agent in AGENTS for task in tasks_of(agent, context)]
    names = list(dict.fromkeys(task.name for task in tasks))

    parser = argparse.ArgumentParser("scripts/check_agents.sh", description=__doc__)
    parser.add_argument("--packages", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    parser.add_argument("--tasks", nargs="+", choices=names, default=names)
    args = parser.parse_args()
    tasks = [task for task in tasks if task.agent in args.agents and task.name in args.tasks]
    try:
        with hosts(1):
            pass
    except pytest.skip.Exception as reason:
        sys.exit(f"The agents cannot be isolated: {reason}")

    folder = Path(tempfile.mkdtemp(prefix="pdloop-agents-"))
    print(f"Logs and requests go to {folder}, which is kept if a check fails.", flush=True)
    rules = [Rule((), "A short title"), *(rule for task in tasks for rule in task.rules())]
    save_checkpoint(folder / "model", rules, context)
    options += ["--dtype", "float32", "--kv-tokens", str(2 * context)]
    options += ["--admin-key", cluster.KEY]  # for the leak check at the end
    with (
        (folder / "server.log").open("w") as log,
        redirect_stdout(log),
        cluster.serve(folder / "model", *options) as server,
    ):
        results = [passes(task, server.url, args.packages, folder) for task in tasks]
    if not all(results):
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
