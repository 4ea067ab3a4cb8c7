"""The files of `pdloop run-batch`, which have OpenAI's lines for batches."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec

from stage.api import SetupError

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"

_ID = re.compile("batch_req_(line_[0-9]+|[0-9a-f]{32})")


class _BatchLine(msgspec.Struct):
    custom_id: str
    url: str
    body: dict[str, Any]
    method: str = "POST"


class Job(NamedTuple):
    """A line's request. Its id stands for all that it asks, so no result is taken for another's."""

    id: str
    custom_id: str | None
    line: int
    url: str = ""
    body: bytes = b""
    problem: str = ""  # for which it cannot be sent

    def result(self, response: dict[str, Any] | None, problem: str = "", code: str = "") -> bytes:
        error = {"code": code, "message": f"line {self.line}: {problem}"} if problem else None
        fields = {"id": self.id, "custom_id": self.custom_id, "response": response, "error": error}
        return json.dumps(fields).encode() + b"\n"


def read_jobs(path: Path, model: str) -> list[Job]:
    first_lines: dict[str, int] = {}
    return [_job(number, line, model, first_lines) for number, line in _lines(path)]


def _job(number: int, text: bytes, model: str, first_lines: dict[str, int]) -> Job:
    failed, custom_id = f"batch_req_line_{number}", None
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = str(error).partition(": line")[0]
        return Job(failed, None, number, problem=f"it is not JSON in UTF-8 ({cause})")
    if isinstance(fields, dict) and isinstance(custom_id := fields.get("custom_id"), str):
        if (first := first_lines.setdefault(custom_id, number)) != number:
            problem = f"line {first} has the same custom_id, {custom_id!r}; give each its own"
            return Job(failed, None, number, problem=problem)
    else:
        custom_id = None
    try:
        line = msgspec.convert(fields, _BatchLine)
    except (msgspec.ValidationError, UnicodeError) as error:
        return Job(failed, custom_id, number, problem=f"it is no line of a batch ({error})")
    if line.method.upper() != "POST" or line.url not in ROUTES:
        return Job(failed, custom_id, number, problem=f"it must POST to one of {', '.join(ROUTES)}")
    if line.body.get("stream"):
        return Job(failed, custom_id, number, problem="a batch cannot stream; leave stream out")
    body = json.dumps(line.body)
    digest = hashlib.sha256(json.dumps([model, custom_id, line.url, body]).encode()).hexdigest()
    return Job(f"batch_req_{digest[:32]}", custom_id, number, line.url, body.encode())


def open_results(path: Path, jobs: list[Job]) -> tuple[BinaryIO, set[str]]:
    """Open the results for appending, and return the ids of the jobs that have succeeded before.

    Failures, and a last line that an interruption has cut short, are dropped, to be tried again.
    """
    wanted, kept = {job.id for job in jobs}, dict[str, bytes]()
    lines = list(_lines(path)) if path.is_file() else []
    for number, text in lines:
        try:
            result = json.loads(text)
            has_failed, name = bool(result["error"]), result["id"]
            is_ours = name in wanted or (has_failed and _ID.fullmatch(name))
        except (ValueError, LookupError, TypeError):
            start = b'{"id": "batch_req_'
            has_failed = is_ours = number == lines[-1][0] and start.startswith(text[: len(start)])
        if not is_ours:
            raise SetupError(
                f"line {number} of {path} is no result of these requests and this model; "
                "name another file with -o, or remove that line"
            )
        if not has_failed:
            kept[name] = text + b"\n"
    if lines:
        draft = (target := path.resolve()).with_name(f".{target.name}.new")
        draft.touch(target.stat().st_mode)
        draft.write_bytes(b"".join(kept.values()))
        draft.replace(target)
    return path.open("ab"), set(kept)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield the lines that are not empty, with their numbers."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path} ({error.strerror})") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise SetupError(f"{path} is in UTF-16; save it in UTF-8")
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
