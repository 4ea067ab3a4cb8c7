"""Finding a model's files, in a folder or on the hub. No code from a checkpoint is ever run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stage.api import SetupError
from stage.models import FAMILIES


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def read(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file of the checkpoint, or {} if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read {path} ({error}); restore that file") from None
        if not isinstance(content, dict):
            raise SetupError(f"{path} does not hold a JSON object; restore that file")
        return content

    @property
    def config(self) -> dict[str, Any]:
        return self.read("config.json")

    @property
    def weight_files(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        shards = self.read(index.name).get("weight_map", {})
        if not isinstance(shards, dict):
            raise SetupError(f"weight_map in {index} is no mapping; restore that file")
        names = sorted(set(map(str, shards.values()))) or ["model.safetensors"]
        return [self.folder / name for name in names]

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for name in ("config.json", "generation_config.json"):
            eos = self.read(name).get("eos_token_id")
            listed = [] if eos is None else eos if isinstance(eos, list) else [eos]
            if not all(type(token) is int and 0 <= token < 2**31 for token in listed):
                raise SetupError(
                    f"eos_token_id in {name} is {eos!r}; set it to an id or a list of ids"
                )
            ids.update(listed)
        return frozenset(ids)


def find_checkpoint(model: str, revision: str | None, *, weights: bool) -> Checkpoint:
    """Find `model`, download what is missing, and check that it can be served."""
    path = Path(model).expanduser()
    is_local = path.exists() or model.startswith(("/", ".", "~"))
    # The config comes first, so that an unknown architecture costs no long download.
    folder = path.resolve() if is_local else _download(model, revision, ["config.json"])
    checkpoint = Checkpoint(folder)
    if not (folder / "config.json").is_file():
        problem = "has no config.json" if folder.is_dir() else "is not a folder"
        raise SetupError(f"the model {model} {problem}; give a checkpoint's folder or its hub id")
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise SetupError(
            f"the architecture {model_type!r} of {model} is not supported; "
            f"choose a model whose model_type is one of: {', '.join(FAMILIES)}"
        )
    if not is_local:
        patterns = ["*.json", "*.jinja", *(["model*.safetensors"] if weights else [])]
        _download(model, folder.name, patterns)  # a snapshot is named after its commit
    if weights and (missing := [file for file in checkpoint.weight_files if not file.is_file()]):
        raise SetupError(
            f"the model {model} has no {missing[0].name}; "
            "add its safetensors weights, or pass --load-format dummy for random ones"
        )
    return checkpoint


def _download(model: str, revision: str | None, patterns: list[str]) -> Path:
    # Imported here, because a local model must not need this package.
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class BarIfSlow(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"delay": 1})  # type: ignore[no-untyped-call]

    try:
        folder = snapshot_download(
            model,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=BarIfSlow,
        )
    except Exception as error:  # the hub's client passes on its HTTP library's errors too
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"the model {model} is no folder and could not be downloaded ({cause}); "
            "check its name, your network and, for a gated model, HF_TOKEN"
        ) from None
    return Path(folder)
