"""NIXL reads between two workers' GPUs: every byte, the speed, and what a peer's death frees.

scripts/check_gpu.sh runs it. With `--device cpu` it reads host memory.
"""

import argparse
import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from pd.host import gpus
from transport.memory import Region
from transport.reader import NixlReader

sys.path.append(str(Path(__file__).parents[1]))
from lib.tables import report, spread

PAGE_BYTES = 12 * 2**20  # of Ouro-1.4B
ROUNDS, TIMEOUT_S = 5, 60


def pattern(page: int, device: str) -> torch.Tensor:
    return torch.arange(PAGE_BYTES // 4, dtype=torch.int32, device=device) * 31 + page


def expose(name: str, device: str, count: int) -> tuple[torch.Tensor, NixlReader]:
    pages = torch.empty(count, PAGE_BYTES // 4, dtype=torch.int32, device=device)
    for number, page in enumerate(pages):
        page.copy_(pattern(number, device))
    pages[-1, -1].item()  # waits until they are written
    region = Region(pages.data_ptr(), PAGE_BYTES, count, "VRAM" if pages.is_cuda else "DRAM")
    return pages, NixlReader(name, {"pages": region})


def export(device: str, count: int, parent: Connection) -> None:
    _pages, reader = expose("prefill", device, count)
    parent.send(reader.agent_info)
    while not parent.poll(0.001):
        reader.poll()


def read(device: str, count: int, parent: Connection) -> None:
    """Read the pages in reverse order, so that each is a descriptor of its own."""
    pages, reader = expose("decode", device, count)
    reader.add_peer("prefill", parent.recv())
    rates = []
    for _ in range(1 + ROUNDS):
        pages.zero_()[-1, -1].item()
        began = time.perf_counter()
        started = reader.read("prefill", "pages", range(count), range(count)[::-1])
        while not started.done:
            reader.poll()
        rates.append(pages.nbytes / (time.perf_counter() - began) / 1e9)
        wrong = [n for n in range(count) if not torch.equal(pages[-1 - n], pattern(n, device))]
        if started.error or wrong:
            sys.exit(f"the read failed ({started.error}), with {len(wrong)} wrong pages")
    parent.send(f"{pages.nbytes / 1e6:,.0f} MB at {spread(rates[1:])} GB/s; first {rates[0]:.1f}")
    parent.recv()
    reader.remove_peer("prefill")
    reader.poll()
    parent.send("it is dropped")
    parent.recv()


def free_bytes(device: str) -> int:
    """Return the free memory of the first GPU, which is the exporter's."""
    time.sleep(1)  # for the driver to finish freeing
    return torch.cuda.mem_get_info()[0] if device == "cuda" else 0


def answer(pipe: Connection) -> object:
    if not pipe.poll(TIMEOUT_S):
        sys.exit(f"a worker gave no answer within {TIMEOUT_S} s")
    return pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--pages", type=int, default=160, help="far more than a context takes")
    args = parser.parse_args()
    shares = gpus.assign(gpus.visible(args.device), {0: 1, 1: 1}, {})
    context = multiprocessing.get_context("spawn")
    free_bytes(args.device)  # before the environment changes
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    workers = []
    for number, job in enumerate((export, read)):
        if shares:
            gpus.GpuShare(shares[number][0], sharers=1).apply_to(os.environ)
        ours, theirs = context.Pipe()
        process = context.Process(target=job, args=(args.device, args.pages, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((process, ours))
    (exporter, from_exporter), (importer_process, importer) = workers

    importer.send(answer(from_exporter))
    link, rate = (
        " to ".join(f"GPU {name}" for (name,) in shares.values()) or "host",
        answer(importer),
    )
    print(f"{link}: {rate}")
    report(f"hand-off, {link}", str(rate))
    before = free_bytes(args.device)
    exporter.kill()
    exporter.join()
    importer.send("the peer is dead")
    answer(importer)
    freed = free_bytes(args.device) - before
    importer_process.kill()
    later = free_bytes(args.device) - before - freed
    if shares:
        figures = f"{freed / 1e6:,.0f} MB by the exporter's, {later / 1e6:,.0f} by the reader's"
        print(f"memory freed by a death: {figures}")
        report("memory freed by a death", figures)
        if freed < args.pages * PAGE_BYTES:
            sys.exit("the dead exporter's pool is still mapped, so a replacement might not fit")


if __name__ == "__main__":
    main()
