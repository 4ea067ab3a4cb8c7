"""What a run must show. Each function yields the faults that it finds."""

from collections.abc import Iterator
from itertools import pairwise

from scripts.agents.agents import AGENTS
from scripts.agents.recorder import Exchange
from scripts.agents.runner import Run
from scripts.agents.tasks import SUMMARY, Task

_PNG_IN_BASE64 = "iVBORw0KGgo"
_PAGE_TOKENS = 16


def find_faults(task: Task, run: Run) -> Iterator[str]:
    excuse = AGENTS[task.agent].status_after_refusal if task.name == "overflow" else 0
    if run.status not in (0, excuse):
        yield f"the agent ended with status {run.status}"
    if task.answer not in run.output:
        yield "the agent did not print the answer"
    for each in run.exchanges:
        if each.status != 200 and not each.is_too_long:
            yield f"{each.method} {each.path} got {each.status}: {each.reply[:300].decode()}"
    if any(tag in each.request for tag in ("<think>", "<tool_call>") for each in run.exchanges):
        yield "a thought or a call reached the agent as text"
    for step, paths in enumerate(task.steps, 1):
        proof = _PNG_IN_BASE64 if paths[-1].endswith(".png") else task.clue(step)
        if not any(proof in each.request for each in _turns(task, run)):
            yield f"the agent never sent what is in {paths[-1]}"
            break
    if task.name == "overflow" and not any(each.is_too_long for each in run.exchanges):
        yield "no request was too long for the context"
    is_long = task.name in ("compaction", "overflow")
    yield from (_of_long_task if is_long else _of_short_task)(task, run)


def summary_requests(task: Task, run: Run) -> list[Exchange]:
    phrase = AGENTS[task.agent].summary_request
    return [each for each in run.exchanges if phrase in each.request and each.prompt_tokens]


def _turns(task: Task, run: Run) -> list[Exchange]:
    """Leave out what was refused, and requests for a title or a summary."""
    phrase = AGENTS[task.agent].summary_request
    answered = (each for each in run.exchanges if each.prompt_tokens)
    return [each for each in answered if '"tools":' in each.request and phrase not in each.request]


def _of_short_task(task: Task, run: Run) -> Iterator[str]:
    turns = _turns(task, run)
    if len(turns) != len(task.steps) + 1:
        yield f"the agent took {len(turns)} turns for {len(task.steps)} calls and an answer"
    for before, after in pairwise(turns):
        if after.cached_tokens < before.prompt_tokens - _PAGE_TOKENS:
            yield f"only {after.cached_tokens} of {before.prompt_tokens} tokens stayed cached"


def _of_long_task(task: Task, run: Run) -> Iterator[str]:
    if not summary_requests(task, run):
        yield "the agent got no summary"
    first_line = task.files()[task.steps[0][0]].decode().partition("\n")[0].strip()
    turns = [each.request for each in _turns(task, run)]
    if not any(first_line in turn for turn in turns):
        yield "the agent never sent the first file"
    elif first_line in turns[-1] or SUMMARY not in turns[-1]:
        yield "the agent did not replace the first file with a summary"
