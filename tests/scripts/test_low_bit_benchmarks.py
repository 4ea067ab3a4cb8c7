"""The arithmetic of scripts/bench/cpu/engine/perplexity.py and loading.py."""

import math
import sys

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from stage.models.checkpoint import Checkpoint
from tests.support import ROOT

sys.path.append(str(ROOT / "scripts/bench"))
from cpu.engine import loading, perplexity


def test_perplexity_weighs_every_scored_token_alike(server, tiny):
    windows = perplexity.cut_windows(server, perplexity.python_prose(), tokens=50, window=40)
    assert [len(window) for window in windows] == [40, 10]
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    first, second = (model(ids, labels=ids).loss.item() for ids in map(as_batch, windows))
    expected = math.exp((39 * first + 9 * second) / 48)
    assert perplexity.perplexity(server, windows) == pytest.approx(expected, rel=1e-4)


def as_batch(window):
    return torch.tensor([window])


def test_each_format_is_held_to_its_own_limit():
    found = {perplexity.BASE: 10, "": 10, "--quantization int8": 10.2, "--quantization fp8": 10.2}
    *_, int8, fp8 = perplexity.table(found).splitlines()
    assert int8.endswith("| 1.0200 | at most 1.01 | missed |")
    assert fp8.endswith("| 1.0200 | at most 1.03 | met |")


def test_a_flag_that_changes_nothing_does_not_meet_its_limit():
    found = {perplexity.BASE: 10, "": 10.01, "--kv-cache-dtype int8": 10.01}
    assert perplexity.table(found).endswith("| the flags changed nothing |")


@pytest.mark.parametrize(
    ("dtype", "stored", "settings"),
    [
        (torch.bfloat16, 64 + 32, ["float32", "int8", "fp8"]),
        (torch.float32, 128 + 32, ["int8", "fp8"]),
        (torch.int8, 32 + 32, []),
    ],
)
def test_the_stored_type_decides_the_size_and_what_is_measured(tmp_path, dtype, stored, settings):
    tensors = {"matrix": torch.zeros(4, 8, dtype=dtype), "norm": torch.zeros(8)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    headers = loading.read_headers(Checkpoint(tmp_path))
    assert sum(map(loading.stored_bytes, headers)) == stored
    assert sum(loading.stored_bytes(header, in_eight_bits=True) for header in headers) == 48 + 32
    assert [value for each in loading.variants(headers) for value in each.values()] == settings
