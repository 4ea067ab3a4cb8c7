"""The published configs of the families that pdloop serves."""

import json
import tarfile
from collections import Counter

import pytest

from stage.models import FAMILIES, model_class
from stage.models.checkpoint import Checkpoint, find_checkpoint
from stage.models.counting import count_parameters
from stage.startup.opening import check_model
from tests.support import SHARED
from tests.support.engines import local

pytestmark = pytest.mark.slow

LAYERS = 4
SHRUNK = {"num_hidden_layers": LAYERS, "vocab_size": 256, "hidden_size": 128, "index_topk": 4}
SHRUNK |= {"intermediate_size": 64, "moe_intermediate_size": 64, "q_lora_rank": 64}
SHRUNK |= {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2}
SHRUNK |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_num_heads": 8}
SHRUNK |= {"moe_shared_expert_intermediate_size": 64, "shared_expert_intermediate_size": 64}
SHRUNK |= {"hybrid_override_pattern": "M*EM", "layers_block_type": ["mamba", "attention", "moe"]}
SHRUNK |= dict.fromkeys(["n_routed_experts", "num_experts", "num_local_experts"], 24)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folders of the configs whose families are served, by their models' names."""
    if not (archive := SHARED / "checkpoints" / "published_configs.tar.xz").is_file():
        pytest.skip("the published configs are not beside this clone")
    with tarfile.open(archive) as file:
        file.extractall(root := tmp_path_factory.mktemp("published"), filter="data")
    folders = sorted(path.parent for path in root.rglob("config.json"))
    return {each.name: each for each in folders if family_of(each) in FAMILIES}


def family_of(folder):
    return Checkpoint(folder).config.get("model_type")


def shrunk(config):
    layers = config.get("num_hidden_layers")
    lists = {k: v[:LAYERS] for k, v in config.items() if isinstance(v, list) and len(v) == layers}
    inner = {"text_config": shrunk(config["text_config"])} if "text_config" in config else {}
    own = config | lists | {key: SHRUNK[key] for key in config.keys() & SHRUNK} | inner
    has_no_experts = "hybrid_override_pattern" in config and "n_routed_experts" not in config
    return own | {"hybrid_override_pattern": "M*-M"} if has_no_experts else own


def test_each_is_taken_as_it_is(published):
    for folder in published.values():
        check_model(find_checkpoint(str(folder), None, weights=False), None, degrees=[1, 4])
    counts = Counter(map(family_of, published.values()))
    assert counts.keys() >= {"gpt_oss", "deepseek_v32", "kimi_k2", "kimi_k25", "glm_moe_dsa"}
    assert (counts["qwen3_5"], counts["qwen3_5_moe"], counts["nemotron_h"]) == (2, 6, 9)
    assert counts.total() >= 66


def test_each_serves_a_request_once_shrunk(published, tmp_path):
    for name, folder in published.items():
        (own := tmp_path / name).mkdir()
        for path in folder.iterdir():
            (own / path.name).write_text(json.dumps(shrunk(json.loads(path.read_text()))))
        stage = local.load(own, load_format="dummy", kernels="reference", kv_tokens=32)
        (tokens,) = local.generate(stage.create_engine(local.NoPeers()), [range(9)], max_tokens=2)
        assert [token.logprob < 0 for token in tokens] == [True, True], name


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [("deepseek-ai--DeepSeek-V3", 671, 37), ("openai--gpt-oss-120b", 117, 5)],
)
def test_parameters_are_counted_as_their_authors_count_them(published, name, billions, active):
    family = model_class(family_of(published[name]))
    counted = count_parameters(family, family.read_config(Checkpoint(published[name]).config))
    assert round((counted.layers + counted.head + counted.table) / 1e9) == billions
    assert round((counted.active + counted.head) / 1e9) == active


def test_a_token_of_deepseek_v3_keeps_576_values_in_a_layer(published):
    config = shrunk(Checkpoint(folder := published["deepseek-ai--DeepSeek-V3"]).config)
    stage = local.load(folder, load_format="dummy", kernels="reference", hf_overrides=config)
    assert stage.buffers.transfer_regions["pages"][0].numel() == 16 * LAYERS * 576
