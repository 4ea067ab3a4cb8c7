"""Reading a command line of `pdloop serve` in any of the ways that vLLM allows."""

from collections import deque
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from typer.core import TyperCommand

from pd import config
from pd.config import vllm
from stage.api import SetupError

VLLM_OPTIONS = "vllm_options"  # their key in the context's `meta`
_BATCH_FILES = "input_file", "output_file"
_SHORT_FLAGS = {"-i": "--input-file", "-o": "--output-file"}


class ServeCommand(TyperCommand):
    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, **options)
        if name != "run-batch":
            self.params = [each for each in self.params if each.name not in _BATCH_FILES]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = {
            flag: not getattr(param, "is_flag", False)
            for param in self.get_params(ctx)
            for flag in (*param.opts, *param.secondary_opts)
        }
        ours, ctx.meta[VLLM_OPTIONS] = separate(args, own)
        return super().parse_args(ctx, ours)


def separate(args: Sequence[str], own: Mapping[str, bool]) -> tuple[list[str], dict[str, Any]]:
    """Return our arguments in their one spelling, and vLLM's own options as config keys.

    `own` tells for each of our flags whether it takes a value.
    """
    words, ours, models, theirs = deque(args), list[str](), list[str](), dict[str, Any]()
    has_model_flag = any(word.partition("=")[0] == "--model" for word in args)
    while words:
        if (word := words.popleft()) == "--":
            models += words
            break
        if not word.startswith("-"):
            models.append(word)
            continue
        flag, attached = _spell(word)
        name = flag.removeprefix("--").replace("-", "_")
        if name.removeprefix("no_") in vllm.SWITCHES:
            theirs[name] = attached[0] if attached else True
        elif own.get(flag) is False:
            ours.append("=".join([flag, *attached]))
        elif flag in own or name in vllm.NAMES or name == "model":
            if not (attached or (words and not _is_option(words[0], own))):
                raise SetupError(f"{flag} needs a value")
            values = attached or [words.popleft()]
            # Until the model is known, a word that follows a value is the model.
            if (name in config.LISTS or name in vllm.NAMES) and (models or has_model_flag):
                while words and not words[0].startswith("-"):
                    values.append(words.popleft())
            if name == "model":
                models += values
            elif flag in own:
                ours += (f"{flag}={value}" for value in values)
            else:
                theirs[name] = " ".join(values)
        else:
            raise SetupError(f"unknown option {flag}; {_advice(name)}")
    if len({word for word in ours if word.startswith("--config=")}) > 1:
        raise SetupError("--config is given twice; join the files, whose sections are then merged")
    if len(models) > 1:
        raise SetupError(
            f"{len(models)} models are given; give one, before any flag that has several values, "
            "and give no value to a switch"
        )
    return [*ours, "--", *models], theirs


def _is_option(word: str, own: Mapping[str, bool]) -> bool:
    """Tell a known flag from a value, which an unset shell variable may have left out."""
    flag = vllm.SHORT_FLAGS.get(given := word.partition("=")[0], given).replace("_", "-")
    name = flag.removeprefix("--").removeprefix("no-").replace("-", "_")
    return flag.startswith("--") and (flag in own or name in vllm.NAMES or name == "model")


def _advice(name: str) -> str:
    known = {each.rpartition(".")[2]: each for each in (*vllm.NAMES, *config.SETTINGS)}
    if nearest := get_close_matches(name, known, n=1, cutoff=0.75):
        return f"the nearest is {config.as_flag(known[nearest[0]])}, and see --help"
    return "pdloop has nothing like it, so leave it out, or see --help and docs/from-vllm.md"


def _spell(word: str) -> tuple[str, list[str]]:
    """Return a flag's long name with hyphens, and the value that is attached to it, if any."""
    given, equals, value = word.partition("=")
    if given[:2] == "-O" and given[2:].isdigit():
        given, equals, value = "-O", "=", given[2:]
    flag, dot, _ = given.partition(".")  # vLLM sets a key of a JSON value by `--flag.key`
    flag = (vllm.SHORT_FLAGS | _SHORT_FLAGS).get(flag, flag).replace("_", "-")
    name = flag.removeprefix("--").replace("-", "_")
    if dot and given.removeprefix("--").replace("-", "_") in vllm.NAMES:
        return given, [value] if equals else []
    if dot and name in (*config.JSON_OBJECTS, *vllm.TRANSLATED):
        raise SetupError(f"{given} is not supported; give {flag} one JSON object")
    return given if dot and name not in vllm.NAMES else flag, [value] if equals else []
