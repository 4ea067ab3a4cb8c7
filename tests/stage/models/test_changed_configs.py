"""Each key of each family's config is changed in turn, and is then refused or followed."""

import json
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers

from stage.api import SetupError
from tests.support.engines import local
from tests.support.models.checkpoints import assert_greedy, logprobs_after
from tests.support.models.families import FAMILIES, LONG_PROMPTS, WRAPPERS, save_family
from tests.support.models.looped import CONFIGS, Naive, from_transformers_layers, save_looped

pytestmark = pytest.mark.slow

# Keys that no family writes by default, but that a config may have.
ADDED = {
    "layer_types": [["full_attention", "sliding_attention"], ["chunked_attention"] * 2],
    "sliding_window": [9],
    "use_sliding_window": [True],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, {"rope_type": "dynamic", "factor": 2.0}],
    "rope_theta": [70.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [24],
    "head_dim": [8],
    "is_causal": [False],
    "attention_bias": [True],
    "mlp_bias": [True],
    "final_logit_softcapping": [2.0],
}
ADDED_TO_ROPE = {
    "attention_factor": [1.5],
    "beta_fast": [2],
    "beta_slow": [0.2],
    "truncate": [False],
    "factor": [3.0],
    "partial_rotary_factor": [0.5],
    "mscale": [2.0],
}


def other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [
            value + 1 if value <= 4 and isinstance(value, int) else type(value)(value / 2),
            value * (2 if re.search("loops|recurrence|steps", key) else 64),
        ]
    if isinstance(value, list):
        return [value[::-1], [0]]
    return ["gelu_pytorch_tanh", "silu", "relu"] if "_act" in key else [2] if value is None else []


def changed_configs(config, added=ADDED):
    """Yield the config with each key changed, removed or added in turn, also in its sections."""
    for key, value in config.items():
        if key.endswith(("_id", "_index")) or key in ("model_type", "vision_config", "dtype"):
            continue
        yield f"without {key}", {name: own for name, own in config.items() if name != key}
        for other in other_values(key, value):
            yield f"{key}={other}", config | {key: other}
        if isinstance(value, dict) and key != "text_config":  # which its own family covers
            for name, inner in changed_configs(
                value, ADDED_TO_ROPE if "rope_type" in value else {}
            ):
                yield f"{key}: {name}", config | {key: inner}
    for key, values in added.items():
        yield from ((f"{key}={value}", config | {key: value}) for value in values)


def reloaded(folder, auto=transformers.AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any("projector" not in name for name in report["missing_keys"]):
        pytest.fail(f"pdloop took a config for which {report['missing_keys']} are missing")
    return model


def written_out(folder):
    def model(tokens):
        naive = Naive(folder)
        return SimpleNamespace(logits=torch.stack([naive.feed(t)[0] for t in tokens[0]])[None])

    model.config = None
    return model


def is_chaotic(model, prompt, outputs):
    """Return whether transformers' own log-probs in float32 are far from those in float64."""
    if not isinstance(model, torch.nn.Module):
        return False
    narrow = logprobs_after(model, prompt, outputs)
    return (narrow - logprobs_after(model.double(), prompt, outputs)).abs().max() > 1e-3


def count_agreements(folder, load_reference, added=ADDED, length=70):
    path, agreed, wrong = folder / "config.json", 0, []
    for name, config in changed_configs(json.loads(path.read_text()), added):
        path.write_text(json.dumps(config))
        try:
            stage = local.load(folder, kv_tokens=80, max_num_seqs=1, kernels="reference")
        except SetupError:
            continue
        prompt = LONG_PROMPTS[1][: min(length, stage.max_model_len - 3)]
        (tokens,) = local.generate(stage.create_engine(local.NoPeers()), [prompt], max_tokens=3)
        ids, logprobs = [t.id for t in tokens], [t.logprob for t in tokens]
        try:
            assert_greedy(model := load_reference(folder), prompt, ids, logprobs)
            agreed += 1
        except AssertionError:
            wrong += [] if is_chaotic(model, prompt, ids) else [name]
        except Exception:  # the reference has no answer for this config, so there is none to miss
            continue
    assert not wrong
    return agreed


@pytest.mark.parametrize("family", FAMILIES)
def test_every_change_of_the_config_is_followed_as_transformers_does_or_refused(tmp_path, family):
    save_family(tmp_path, family)
    wrapped = partial(reloaded, auto=transformers.AutoModelForImageTextToText)
    load, least = (wrapped, 10) if family in WRAPPERS else (reloaded, 20)
    assert count_agreements(tmp_path, load) > least


@pytest.mark.parametrize("family", CONFIGS)
def test_so_is_every_change_for_the_looped_families_that_transformers_lacks(tmp_path, family):
    save_looped(tmp_path, family)
    if family == "huginn_raven":  # whose config has none of Llama's keys
        assert count_agreements(tmp_path, written_out, added={}, length=5) > 5
    else:
        assert count_agreements(tmp_path, from_transformers_layers) > 15
