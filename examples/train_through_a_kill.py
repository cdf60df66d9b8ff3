#!/usr/bin/env python3
"""Kills rank 0 in the middle of DDP training. The others shrink the job and train on.

    python examples/train_through_a_kill.py [--device cuda] [--ranks 3]

The exit status is 1 unless every survivor ends with the weights that the data was made with.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

import torch
import torch.distributed as dist
import wigwag
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 200
FATAL_STEP = 10
FEATURES = 16


def train(model: nn.Module, step: torch.Tensor, truth: torch.Tensor, is_victim: bool) -> None:
    """Trains until `step` reaches STEPS, from wherever rank 0 is."""
    # A failed allreduce may have succeeded on some ranks, which are then one step ahead. DDP aligns
    # the weights. An optimizer that has a state would need that broadcast too.
    dist.broadcast(step, 0)
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    while step < STEPS:
        if is_victim and step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        inputs = torch.randn(32, FEATURES, device=truth.device)
        optimizer.zero_grad()
        (replica(inputs) - inputs @ truth.T).square().mean().backward()
        optimizer.step()
        step += 1


def run_rank(rank: int, store: str, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if args.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("wigwag", init_method=store, rank=rank, world_size=args.ranks)
    truth = torch.linspace(-1, 1, FEATURES, device=args.device).unsqueeze(0)
    model, step = nn.Linear(FEATURES, 1, bias=False, device=args.device), torch.tensor(0)
    while step < STEPS:
        try:
            train(model, step, truth, is_victim=rank == 0)
        except wigwag.Error as error:
            start = time.perf_counter()
            lost = wigwag.shrink()
            milliseconds = 1e3 * (time.perf_counter() - start)
            if dist.get_rank() == 0:
                print(f"step {step}: {error}")
                print(f"going on without ranks {lost} after {milliseconds:.0f} ms", flush=True)
    gap = (model.weight - truth).abs().max().item()
    print(f"rank {rank}, now {dist.get_rank()} of {dist.get_world_size()}: off by {gap:.0e}")
    dist.destroy_process_group()
    sys.exit(0 if gap < 1e-4 else 1)


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=3)
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("--ranks must be at least 2")
    if args.device == "cuda" and torch.cuda.device_count() == 0:
        parser.error("torch sees no GPU")
    return args


def start(target: Callable[..., None], *arguments: object) -> BaseProcess:
    """Not torchrun or torch.multiprocessing.spawn, which end all ranks when one dies."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "torch._dynamo"])
    process = processes.Process(target=target, args=arguments)
    process.start()
    return process


def main() -> int:
    args = parse_arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            start(run_rank, rank, f"file://{folder}/store", args) for rank in range(args.ranks)
        ]
        for process in ranks:
            process.join()
    return 0 if all(process.exitcode == 0 for process in ranks[1:]) else 1


if __name__ == "__main__":
    sys.exit(main())
