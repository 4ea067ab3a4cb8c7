"""Compiles Triton's launches for a GPU that is not there, and reads the machine code."""

import re
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

_USAGE = re.compile(r"REG:(\d+) STACK:(\d+)")
_LABEL = re.compile(r"(\.L_x_\d+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(.*?)\s*;")
_BRANCH = re.compile(r"BRA\b.*\((\.L_x_\d+)\)")
_PRODUCT = re.compile(r"[HQ]G?MMA\b")
_COPY = re.compile(r"LDGSTS\S*?(?:\.(64|128))?\s")
_WAIT = re.compile(r"DEPBAR\.LE SB0, (\w+)")


def compile_launches(capability: int) -> list[Any]:
    """Compile every later launch in place of running it, and list its kernel in the result."""
    target, launched = GPUTarget("cuda", capability, 32), []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        launched.append(run(self, *args, warmup=True, **kwargs))

    triton.JITFunction.run = only_compile
    return launched


@dataclass(frozen=True)
class Loop:
    """An innermost loop that multiplies on tensor cores, as the instructions of one warp."""

    instructions: list[str]

    @property
    def spills(self) -> int:
        """Count the loads and stores of values that did not fit in the registers."""
        return sum(each.startswith(("LDL", "STL")) for each in self.instructions)

    @property
    def blocking_loads(self) -> int:
        """Count the loads from memory straight into registers, for which a turn must wait."""
        return sum(each.startswith("LDG.") for each in self.instructions)

    @property
    def blocks_in_flight(self) -> float:
        """Return the fewest bytes that are on their way during a product, over those of one turn.

        Copies are committed in groups, and a wait names how many groups may stay unfinished. The
        loop is followed for enough turns to fill any pipeline.
        """
        groups, uncommitted = deque[int](), 0
        for _ in range(16):
            copied, in_flight = 0, []
            for instruction in self.instructions:
                if copy := _COPY.match(instruction):
                    size = int(copy[1] or 32) // 8
                    uncommitted, copied = uncommitted + size, copied + size
                elif instruction.startswith("LDGDEPBAR"):
                    groups.append(uncommitted)
                    uncommitted = 0
                elif wait := _WAIT.match(instruction):
                    while len(groups) > int(wait[1], 16):
                        groups.popleft()
                elif _PRODUCT.match(instruction):
                    in_flight.append(sum(groups) + uncommitted)
        return min(in_flight) / copied if copied else 0


class MachineCode:
    def __init__(self, kernel: Any) -> None:
        self._cubin = kernel.asm["cubin"]
        usage = self._read(triton.knobs.nvidia.cuobjdump.path, "-res-usage")
        # Each is a thread's. Spills outside its inner loops cost a kernel little.
        self.registers, self.spilled_bytes = map(int, _USAGE.search(usage).groups())

    @cached_property
    def loops(self) -> list[Loop]:
        return list(inner_loops(self._read(triton.knobs.nvidia.nvdisasm.path, "-c")))

    def _read(self, *command: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self._cubin)
            return subprocess.check_output([*command, file.name], text=True, stderr=subprocess.PIPE)


def inner_loops(listing: str) -> Iterator[Loop]:
    """Yield the loops of a disassembly. Each ends with a branch back to a label."""
    instructions, labels, last_end = list[str](), dict[str, int](), 0
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(instructions)
        elif instruction := _INSTRUCTION.match(line):
            instructions.append(instruction[1])
            branch = _BRANCH.match(instruction[1])
            if branch and (start := labels.get(branch[1], -1)) >= last_end:
                body = instructions[start:]
                if any(map(_PRODUCT.match, body)):
                    last_end = len(instructions)
                    yield Loop(body)


def constants(kernel: Any) -> dict[str, Any]:
    """Return the parameters that are compiled into a kernel, by name."""
    names = kernel.src.fn.arg_names
    return {names[path[0]]: value for path, value in kernel.src.constants.items() if not path[1:]}
