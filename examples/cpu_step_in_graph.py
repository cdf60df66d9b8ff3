#!/usr/bin/env python3
"""Runs a CPU step in the middle of a CUDA graph, with Wigwag's flags.

The graph computes a vector, hands it to a host thread, waits for that thread's answer, and carries
on with it. Nothing synchronises with the GPU in between, and the graph is captured only once.
"""

import sys
import threading
import time
from datetime import timedelta

import torch
import wigwag

REPLAYS = 100
LENGTH = 1024


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this example needs a GPU")
    asked, answered, failed = (torch.zeros(1, dtype=torch.int64).pin_memory() for _ in range(3))
    exchange = torch.zeros(LENGTH, dtype=torch.int64).pin_memory()
    exchange_on_gpu = wigwag.map_pinned_tensor(exchange)
    seq = torch.zeros(1, dtype=torch.int64, device="cuda")
    state = torch.arange(LENGTH, device="cuda")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        wigwag.seq_add_one(seq)  # each replay has the next number
        exchange_on_gpu.copy_(state * 31 % 1009)
        wigwag.write_flag(asked, seq)
        wigwag.wait_flag(answered, seq, timeout=timedelta(seconds=10), failed=failed)
        state.add_(exchange_on_gpu)

    def serve() -> None:
        # The GPU waits for this thread, so it must not call CUDA. It touches only CPU tensors.
        for number in range(1, REPLAYS + 1):
            while asked.item() < number:
                time.sleep(0)
            exchange.copy_(exchange.sort().values)
            answered.fill_(number)

    threading.Thread(target=serve, daemon=True).start()
    start = time.perf_counter()
    for _ in range(REPLAYS):
        graph.replay()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start

    expected = torch.arange(LENGTH)
    for _ in range(REPLAYS):
        expected += (expected * 31 % 1009).sort().values
    right = not failed.item() and state.cpu().equal(expected)
    print(f"{REPLAYS} replays, {1e6 * seconds / REPLAYS:.0f} us each: {'ok' if right else 'WRONG'}")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
