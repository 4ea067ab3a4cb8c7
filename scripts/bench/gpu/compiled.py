"""Read the inner loops of the main kernels, COMPILED for a card that need not be there.

.venv/bin/python scripts/bench/gpu/compiled.py [--capability 90] [--only FORMAT] [PART ...]
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from stage.kernels.base import LinearKind, ModelShape, Routing
from stage.kernels.gpu import TritonKernels, trials
from stage.kernels.gpu.jit import LaunchContext
from stage.kernels.quantization import EIGHT_BIT_TYPES

sys.path.append(str(Path(__file__).parents[1]))
from lib.compiling import Loop, MachineCode, compile_launches, constants
from lib.formats import FORMATS, valueless_weight
from lib.tables import markdown

GATE_UP = 2 * 14336, 4096  # of Llama-8B, whose heads these are too
HEADS = ModelShape(heads=32, kv_heads=8, head_dim=128, qk_norm=False, vocab=8)
EXPERTS, ROUTING, HIDDEN, WIDTH = 128, Routing(8, True), 2048, 768  # of Qwen3-30B-A3B
PARTS = {
    "matmul": list(FORMATS),
    "experts": ["unquantised", "FP8 by 128", "int4 by 128 with zeros"],
    "attention": ["unquantised", *EIGHT_BIT_TYPES],
}
KERNELS = "_matmul", "_expert_matmul", "_attend"


class Row(NamedTuple):
    """One inner loop of one candidate."""

    block: str  # what one turn takes
    stages: int
    warps: int
    per_element: float  # instructions of all threads, for each weight or each score
    shared_bytes: int
    registers: int
    loop: Loop


def rows(kernels: TritonKernels, launched: list[Any], part: str, form: str) -> Iterator[Row]:
    """Yield the loops of each Triton candidate, for weights or KV of this form."""
    gated, shape, prefix = LinearKind.SILU_GATED, HEADS, ("decode attention", "prompt attention")
    if part == "matmul":
        layer, prefix = kernels.linear(valueless_weight(form, *GATE_UP), None, gated), gated
    elif part == "experts":
        pair = valueless_weight(form, 2 * WIDTH, HIDDEN), valueless_weight(form, HIDDEN, WIDTH)
        layer, prefix = kernels.experts([pair] * EXPERTS, EXPERTS, ROUTING, gated), "mixture"
    else:
        layer, shape = None, HEADS._replace(kv_dtype=EIGHT_BIT_TYPES.get(form))
    seen = set()
    for trial in trials.for_model(kernels, shape):
        for candidate in trial.candidates if trial.operation.startswith(prefix) else ():
            if isinstance(candidate, str) or candidate in seen:  # a library's is not ours to read
                continue
            seen.add(candidate)
            kernels.context.choices[trial.operation] = candidate
            launched.clear()
            trial.make_workload()()
            main = [each for each in launched if each.name in KERNELS]
            yield from _loops(main[-1 if part == "attention" else 0], candidate.stages)
    del layer  # the kernels hold it only weakly


def _loops(kernel: Any, stages: int) -> Iterator[Row]:
    code, fixed, warps = MachineCode(kernel), constants(kernel), kernel.metadata.num_warps
    if kernel.name == "_attend":
        elements = fixed["QUERIES"] * fixed["TOKENS"]
        block = "{QUERIES} queries x {TOKENS} tokens".format(**fixed)
        names = [f"{block}, {kind}" for kind in ("unmasked", "masked")]
        names = names if fixed["IS_WIDE"] else [f"{block}, decoding"]
    else:
        elements = fixed["BLOCK_OUTPUTS"] * fixed["BLOCK_INPUTS"]
        names = ["{BLOCK_ROWS} rows x {BLOCK_OUTPUTS} x {BLOCK_INPUTS}".format(**fixed)]
    for name, loop in zip(names, code.loops, strict=True):
        per_element = len(loop.instructions) * 32 * warps / elements
        yield Row(name, stages, warps, per_element, kernel.metadata.shared, code.registers, loop)


def cells(row: Row) -> list[str]:
    loop = row.loop
    return [
        row.block,
        *map(str, (row.warps, row.stages, len(loop.instructions))),
        f"{row.per_element:.2f}",
        *map(str, (round(row.shared_bytes / 1024), row.registers, loop.spills)),
        f"{loop.blocks_in_flight:.1f}",
        str(loop.blocking_loads),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--capability", type=int, default=90, choices=[80, 86, 89, 90])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument(
        "--only", action="append", choices=[*FORMATS, *EIGHT_BIT_TYPES], metavar="FORMAT"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; name some of {', '.join(PARTS)}")
    launched = compile_launches(args.capability)
    print(f"COMPILED for sm_{args.capability} in {args.dtype} by Triton {triton.__version__}")
    for part in args.parts or PARTS:
        table = []
        for form in (each for each in PARTS[part] if each in (args.only or [each])):
            context = LaunchContext(torch.device("meta"), 132, divmod(args.capability, 10))
            kernels = TritonKernels(getattr(torch, args.dtype), context)
            table += ([form, *cells(row)] for row in rows(kernels, launched, part, form))
        header = [part, "block", "warps", "stages", "instructions for a block"]
        header += [f"for a {'score' if part == 'attention' else 'weight'}", "shared KiB"]
        header += ["registers", "spills", "blocks in flight", "blocking loads"]
        if table:
            print(f"\n{markdown(header, table)}", flush=True)


if __name__ == "__main__":
    main()
