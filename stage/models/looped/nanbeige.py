"""Nanbeige: Llama's layers and final norm, run more than once."""

from dataclasses import dataclass

from torch import Tensor

from stage.kernels.base import Attention, Branch
from stage.loading.fields import RawConfig, flag, listed, require_off, size
from stage.models.config import ModelConfig, read_llama_fields
from stage.models.dense.llama import Llama

_UNSUPPORTED_OPTIONS = (
    *("enable_double_loop_split", "loop_share_kv", "enable_hyper_connection", "enable_mhc"),
    *("enable_depth_attention", "qk_layernorm", "emb_neighbor_num", "use_sliding_window"),
)


@dataclass(frozen=True)
class NanbeigeConfig(ModelConfig):
    norm_in_coda: bool = False  # the final norm runs once, in the coda, and not after each loop


class Nanbeige(Llama):
    is_looped = True
    config: NanbeigeConfig

    @staticmethod
    def read_config(raw: RawConfig) -> ModelConfig:
        require_off(raw, *_UNSUPPORTED_OPTIONS)
        losses = listed(raw, "loop_loss_weights")
        shared = read_llama_fields(raw, loops=len(losses) + 1 if losses else size(raw, "num_loops"))
        shared = shared.without_windows(raw)
        return NanbeigeConfig(**vars(shared), norm_in_coda=flag(raw, "skip_loop_final_norm"))

    def end_loop(self, state: Tensor, branch: Branch) -> Tensor:
        normalised = super().end_loop(state, branch)  # which adds the branch to `state`
        return state if self.config.norm_in_coda else normalised

    def coda(self, state: Tensor, attention: Attention | None) -> Tensor:
        return self.norm(state) if self.config.norm_in_coda else super().coda(state, attention)
