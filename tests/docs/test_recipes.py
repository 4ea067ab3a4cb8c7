"""The manual's recipes for coding agents stay in the shape that scripts/check_agents.sh reads."""

import json
import tomllib

import pytest

from scripts.agents.agents import AGENTS
from scripts.agents.recipes import read_recipe, read_server_options

PARSERS = {"json": json.loads, "toml": tomllib.loads, "mjs": str}


@pytest.mark.parametrize("name", AGENTS)
def test_a_recipe_fits_the_server_that_the_page_starts(name):
    recipe, options = read_recipe(AGENTS[name].title), read_server_options()
    assert "'a task'" in recipe.commands_for("a task")
    for path, content in recipe.files.items():
        assert PARSERS[path.rpartition(".")[2]](content)
    flags = ["--served-model-name", "--api-key"]
    flags += [] if name == "ai-sdk" else ["--max-model-len"]  # it learns of the end by a refusal
    for flag in flags:
        assert options[options.index(flag) + 1] in "".join(
            [recipe.commands, *recipe.files.values()]
        )
