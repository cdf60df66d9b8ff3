#!/usr/bin/env python3
"""Kills rank 0 in the middle of DDP training, and admits a new process in its place.

    python examples/train_with_a_replacement.py [--device cuda] [--ranks 3]

The job runs twice, the first time undisturbed. The exit status is 1 unless every rank of both runs
ends with the same weights, bit for bit.
"""

import argparse
import hashlib
import os
import secrets
import signal
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import wigwag
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from train_through_a_kill import FATAL_STEP, FEATURES, parse_arguments, start

STEPS = 30  # too few to converge, so that a step which is lost or repeated shows in the weights


@dataclass
class State:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    step: int = 0


def train(state: State, device: str, is_victim: bool) -> None:
    # Survivors may be a step apart, and a newcomer has nothing. Rank 0 is always a survivor, so all
    # go on from its state. DDP broadcasts the weights.
    progress: list[Any] = [state.step, state.optimizer.state_dict()]
    dist.broadcast_object_list(progress, 0)
    state.step, optimizer_state = progress
    state.optimizer.load_state_dict(optimizer_state)
    replica = DistributedDataParallel(state.model)
    while state.step < STEPS:
        if is_victim and state.step == FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        # A batch belongs to a step and a rank, whichever process has that rank now.
        torch.manual_seed(state.step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(32, FEATURES, device=device)
        state.optimizer.zero_grad()
        (replica(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        state.optimizer.step()
        state.step += 1


def run_rank(rank: int, folder: str, args: argparse.Namespace, role: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    if args.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    model = nn.Linear(FEATURES, 1, bias=False, device=args.device)
    state = State(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    store = dist.FileStore(f"{folder}/store")  # type: ignore[attr-defined]
    if role == "newcomer":
        wigwag.join(store)
    else:
        dist.init_process_group("wigwag", store=store, rank=rank, world_size=args.ranks)
    while state.step < STEPS:
        try:
            if missing := args.ranks - dist.get_world_size():
                admitted = wigwag.grow(store, missing)
                if dist.get_rank() == 0:
                    print(f"admitted ranks {admitted}", flush=True)
            train(state, args.device, is_victim=role == "victim")
        except wigwag.Error as error:
            lost = wigwag.shrink()
            if dist.get_rank() == 0:
                print(f"step {state.step}: {error}")
                print(f"lost ranks {lost}", flush=True)
    torch.save(model.weight.detach().cpu(), f"{folder}/weights{dist.get_rank()}")
    dist.destroy_process_group()


def run_job(args: argparse.Namespace, is_disturbed: bool) -> list[str]:
    """Returns a digest of each rank's weights."""
    with tempfile.TemporaryDirectory() as folder:
        roles = ["victim" if is_disturbed else "member"] + ["member"] * (args.ranks - 1)
        ranks = [start(run_rank, rank, folder, args, role) for rank, role in enumerate(roles)]
        if is_disturbed:
            ranks[0].join()
            ranks[0] = start(run_rank, 0, folder, args, "newcomer")
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            sys.exit("a rank has failed")
        weights = [torch.load(f"{folder}/weights{rank}").tolist() for rank in range(args.ranks)]
    return [hashlib.sha256(repr(values).encode()).hexdigest()[:16] for values in weights]


def main() -> int:
    args = parse_arguments(__doc__)
    os.environ.setdefault("WIGWAG_SECRET", secrets.token_hex(32))  # which a newcomer must know
    # A new DDP lays its gradients out differently, which must not change the order of a sum.
    os.environ["WIGWAG_REPRODUCIBLE"] = "1"
    runs = {"undisturbed": run_job(args, False), "disturbed": run_job(args, True)}
    for name, digests in runs.items():
        for rank, digest in enumerate(digests):
            print(f"{name} run, rank {rank}: weights {digest}")
    return 0 if len({*runs["undisturbed"], *runs["disturbed"]}) == 1 else 1


if __name__ == "__main__":
    sys.exit(main())
