"""Naming the CPU of a comparison, and holding the systems to AVX2."""

import re

AVX2_SETTINGS = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_INSTRUCTION_SETS = (
    *("avx2", "fma", "f16c", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_bf16", "amx_int8"),
)


def describe(cpuinfo: str, is_held_to_avx2: bool) -> str:
    """Say which CPU the text of /proc/cpuinfo describes, and which instructions were allowed."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", cpuinfo, re.MULTILINE))
    name, family, model = (fields.get(k, "unknown") for k in ("model name", "cpu family", "model"))
    sets = [each for each in _INSTRUCTION_SETS if each in fields.get("flags", "").split()]
    text = (
        f"The CPU is {name} (family {family}, model {model}), with {', '.join(sets) or 'no AVX2'}."
    )
    if not is_held_to_avx2:
        return f"{text} Every system was free to use all of its instructions."
    text += (
        " numba, oneDNN, ATen and MKL were held to avx2, fma and f16c, and vLLM ran in float32."
        " llama.cpp used whatever its build was compiled for."
    )
    if "avx512f" in sets:
        text += (
            " vLLM could not be held fully: it picks its compiled extension by the CPU's flags,"
            " which no setting changes, so its own kernels, attention among them, used AVX-512."
        )
    return text
