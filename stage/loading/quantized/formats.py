"""Finds a checkpoint's format, in config.json or in a file beside it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from stage.api import SetupError
from stage.loading.fields import QUANTIZATION_FILES, RawConfig, section, unsupported
from stage.loading.quantized import awq, compressed_tensors, fp4, fp8, gptq, modelopt
from stage.loading.quantized.base import QuantFormat, one_of
from stage.loading.quantized.names import read_unquantised

# The keys are values of `quant_method`.
_READERS: Mapping[str, Callable[[RawConfig], QuantFormat]] = {
    "fp8": fp8.read_format,
    "mxfp4": fp4.read_format,
    "modelopt": modelopt.read_format,
    "compressed-tensors": compressed_tensors.read_format,
    "awq": awq.read_format,
    "gptq": gptq.read_format,
}


def find_format(config: RawConfig, read_file: Callable[[str], RawConfig]) -> QuantFormat | None:
    """Return the format, or None for plain weights. A file supplies what config.json leaves out."""
    config = {**section(config, "text_config"), **config}
    if value := config.get("quantization"):
        raise unsupported("quantization", value, "MLX weights cannot be served, so choose others")
    raw = section(config, "quantization_config") or section(config, "compression_config")
    where = "config.json"
    for name, method in QUANTIZATION_FILES.items():
        content = read_file(name)
        method = content.get("quant_method", method)
        if content and raw.get("quant_method", method) == method:
            where = f"config.json or {name}" if raw else name
            raw = {"quant_method": method, **content, **raw}
            break
    if not raw:
        return None
    try:
        raw = {**section(raw, "quantization"), **raw}  # as ModelOpt's own file nests its fields
        found = _READERS[one_of(raw, "quant_method", list(_READERS))](raw)
        return replace(found, unquantised=read_unquantised(raw))
    except SetupError as error:
        raise SetupError(str(error).replace("in config.json", f"in {where}")) from None
