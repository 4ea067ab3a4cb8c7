"""Running `pdloop bench` in the test's process, and writing conversations for it."""

import json

from typer.testing import CliRunner

from pdloop.cli.app import app


def bench(*options, **environment):
    arguments = ["bench", *map(str, options)]
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)


def turn(blocks, out=4, **fields):
    return {"in": 64 * len(blocks), "out": out, "hash_ids": list(blocks), **fields}


def growing(turns):
    """Return turns of which each adds one block to the one before."""
    return [turn(range(blocks)) for blocks in range(1, turns + 1)]


def save(folder, *conversations):
    folder.mkdir(exist_ok=True)
    for number, requests in enumerate(conversations):
        (folder / f"{number:02}.json").write_text(json.dumps({"requests": requests}))
