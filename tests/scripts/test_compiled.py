"""The benchmark of compiled code: how it reads a loop, and what it finds in the low-bit matmuls."""

import os
import subprocess
import sys

import pytest

from scripts.bench.lib.compiling import inner_loops
from tests.support import ROOT

COPY, COMMIT, PRODUCT = (
    "LDGSTS.E.BYPASS.128 [R1], [R2.64]",
    "LDGDEPBAR",
    "HMMA.16816.F32 R4, R8, R12, R4",
)
# Half of what widening and scaling each weight through float32 takes, in its best tile.
MOST_INSTRUCTIONS = {
    ("FP8 by 128", 16): 9.91 / 2,
    ("FP8 by 128", 64): 10.17 / 2,
    ("int4 by 128 with zeros", 16): 8.89 / 2,
    ("int4 by 128 with zeros", 64): 9.25 / 2,
}


def loops(*lines):
    text = (line if line.endswith(":") else f"  /*00a0*/  {line} ;" for line in lines)
    return list(inner_loops("\n".join(text)))


def test_only_innermost_loops_that_multiply_are_read():
    inner = "STL [R1], R2", PRODUCT, "@!P0 LDG.E R2, [R4.64]", "LDL R2, [R1]", "@P1 BRA `(.L_x_2)"
    spin = ".L_x_3:", "NOP", "@P2 BRA `(.L_x_3)"
    (loop,) = loops(".L_x_1:", PRODUCT, ".L_x_2:", *inner, *spin, "BRA `(.L_x_1)")
    assert (len(loop.instructions), loop.spills, loop.blocking_loads) == (5, 2, 1)


@pytest.mark.parametrize(
    ("body", "blocks"),
    [
        (["DEPBAR.LE SB0, 0x0", PRODUCT, COPY, COMMIT], 0),
        (["DEPBAR.LE SB0, 0x0", COPY, COMMIT, PRODUCT], 1),
        (["DEPBAR.LE SB0, 0x4", PRODUCT, COPY, COMMIT, COPY, COMMIT], 2),
        (["DEPBAR.LE SB0, 0x1", PRODUCT, COPY, COMMIT, "LDGSTS.E [R1], [R2.64]", COMMIT], 0.2),
    ],
    ids=["waits for all", "copies first", "two stages ahead", "only a page table"],
)
def test_loads_count_as_in_flight_only_if_a_wait_leaves_them_so(body, blocks):
    (loop,) = loops(".L_x_0:", *body, "BRA `(.L_x_0)")
    assert loop.blocks_in_flight == blocks


def table(part, *forms):
    command = [sys.executable, ROOT / "scripts/bench/gpu/compiled.py", part]
    command += [f"--only={form}" for form in forms]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    title, _, header, _, *rows = (line.strip("| ").split(" | ") for line in output.splitlines())
    assert title[0].startswith("COMPILED for sm_90")
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.slow
def test_for_up_to_64_rows_triton_widens_low_bits_in_few_instructions_and_never_waits():
    found = set()
    for row in table("matmul", *(form for form, _ in MOST_INSTRUCTIONS)):
        assert row["spills"] == row["blocking loads"] == "0", row
        assert float(row["blocks in flight"]) >= 1, row
        if (case := (row["matmul"], int(row["block"].split()[0]))) in MOST_INSTRUCTIONS:
            assert float(row["for a weight"]) <= MOST_INSTRUCTIONS[case], row
            found.add(case)
    assert found == set(MOST_INSTRUCTIONS)


@pytest.mark.slow
def test_both_triton_attentions_have_a_candidate_that_prefetches_kv():
    rows = table("attention", "unquantised")
    prefetching = [row for row in rows if float(row["blocks in flight"]) >= 1]
    assert {row["block"].split(", ")[1] for row in prefetching} == {
        "decoding",
        "unmasked",
        "masked",
    }
    assert all(row["spills"] == row["blocking loads"] == "0" for row in rows)
