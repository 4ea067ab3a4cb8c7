"""Finds the files of the model and of the adapters with which a cluster starts."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pd.config import Config, check_adapter_name
from pd.control.serving.adapters import read_adapter
from pd.control.serving.preflight import preflight
from router.supervision import Assignment
from router.text.templates.chat_template import read_template
from stage.api import SetupError
from stage.loading.adapter_files import ADAPTER_CONFIG, AdapterConfig, AdapterFiles
from stage.models.checkpoint import Checkpoint, find_checkpoint, find_lone_adapter
from stage.settings import HIGHEST_LORA_RANK
from transport.keys import CurveKeys


@dataclass(frozen=True)
class Served:
    config: Config  # in which the model is the base
    checkpoint: Checkpoint
    names: tuple[str, ...]  # of the base
    adapters: dict[str, AdapterFiles]
    default_adapter: str  # for requests that name no model
    text_folder: Path  # that has the tokenizer

    @classmethod
    def find(cls, config: Config) -> "Served":
        """If the model is only an adapter, that gets its names, and is served over its base."""
        model, revision = config.cluster.model, config.cluster.revision
        names, adapters = config.router.served_model_names or (model,), {}
        if lone := find_lone_adapter(model, revision):
            adapters = dict.fromkeys(names, files := read_adapter(names[0], model, revision))
            config = _over_base(config, AdapterConfig.read(files.config))
            names = (config.cluster.model,)
        for name, _, path in (each.partition("=") for each in config.cluster.lora_modules):
            check_adapter_name(name, [*names, *adapters])
            adapters[name] = read_adapter(name, path)
        checkpoint = _find_checkpoint(config, model if lone else None)
        has_text = lone and (lone / "tokenizer.json").exists()
        text_folder = lone if lone and has_text else checkpoint.folder
        default = next(iter(adapters)) if lone else ""
        return cls(config, checkpoint, names, adapters, default, text_folder)

    def assignment(self, keys: CurveKeys | None) -> Assignment:
        """Read the user's files once, so that a later router is like the first."""
        template = self.config.router.chat_template
        generation_config = self.checkpoint.read("generation_config.json")
        own = self.checkpoint  # or a lone adapter's files for text
        own = own if own.folder == self.text_folder else Checkpoint(self.text_folder)
        return Assignment(
            names=self.names,
            folder=str(self.text_folder),
            may_lack_tokenizer=self.config.stage.load_format == "dummy",
            chat_template=read_template(template) if template else None,
            eos_token_ids=self.checkpoint.eos_token_ids | own.eos_token_ids,
            generation_config=own.read("generation_config.json") or generation_config,
            keys=keys,
            default_adapter=self.default_adapter,
        )


def _over_base(config: Config, adapter: AdapterConfig) -> Config:
    if not (base := adapter.base_model_name_or_path):
        raise SetupError(
            f"the model {config.cluster.model} is an adapter whose {ADAPTER_CONFIG} names no base; "
            "serve its base, and give the adapter to --lora-modules"
        )
    rank = min(max(config.stage.max_lora_rank, adapter.highest_rank), HIGHEST_LORA_RANK)
    return replace(
        config,
        cluster=replace(config.cluster, model=base, revision=adapter.revision),
        stage=replace(config.stage, enable_lora=True, max_lora_rank=rank),
    )


def _find_checkpoint(config: Config, adapter: str | None) -> Checkpoint:
    cluster, stage = config.cluster, config.stage
    try:
        checkpoint = find_checkpoint(
            cluster.model,
            cluster.revision,
            weights=stage.load_format != "dummy",
            overrides=stage.hf_overrides,
            preflight=partial(preflight, config=config),
        )
    except SetupError as error:
        if adapter:
            raise SetupError(f"the adapter {adapter} names its base, but {error}") from None
        raise
    if max(cluster.degrees) > 1:  # so that a wrong degree is refused before its ranks are started
        preflight(checkpoint, None, config)
    return checkpoint
