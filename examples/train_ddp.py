#!/usr/bin/env python3
"""Trains a small byte-level transformer with DDP, on Wigwag and then on Gloo, and compares them.

    python examples/train_ddp.py [--device cuda] [--ranks 2] [--text FILE]

It starts its own ranks. The only line that concerns Wigwag is the one that names the backend. The
exit status is 1 unless the loss falls, follows Gloo's, and all ranks end with the same weights.
"""

import argparse
import hashlib
import json
import os
import pydoc_data.topics
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel

BACKENDS = ("wigwag", "gloo")
SYSTEM_TEXT = Path("/usr/share/common-licenses/GPL-3")
CONTEXT = 64  # bytes that the model sees
BATCH = 8  # sequences for each rank and step
HEADS = 4
TOLERANCE = 1e-3  # the backends add in different orders, and training spreads the last bit


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(seen.transpose(1, 2).flatten(2))
        output: torch.Tensor = x + self.think(x)
        return output


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.place = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, HEADS) for _ in range(layers)))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each byte of `text` from those before it."""
        logits = self.predict(self.blocks(self.embed(text[:, :-1]) + self.place))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


@dataclass
class Run:
    """What one rank saw with one backend."""

    losses: list[float]  # the mean over the ranks, for each step
    step_seconds: float  # the median
    weights: str  # a digest of their bits


def train(text: torch.Tensor, device: torch.device, args: argparse.Namespace) -> Run:
    torch.manual_seed(dist.get_rank())  # ranks start apart, and DDP's broadcast aligns them
    model = DistributedDataParallel(Transformer(args.width, args.layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25 / args.width)
    windows = text.unfold(0, CONTEXT + 1, 1)
    losses, seconds = [], []
    for _ in range(args.steps):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(device, torch.int64)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
        seconds.append(time.perf_counter() - start)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    digest = hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()
    return Run(losses, statistics.median(seconds), digest)


def run_rank(rank: int, text: bytes, folder: Path, args: argparse.Namespace) -> None:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // args.ranks))
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    for backend in BACKENDS:
        store = f"file://{folder / backend}"
        dist.init_process_group(backend, init_method=store, rank=rank, world_size=args.ranks)
        run = train(torch.frombuffer(bytearray(text), dtype=torch.uint8), device, args)
        dist.destroy_process_group()
        (folder / f"{backend}-{rank}.json").write_text(json.dumps(asdict(run)))


def report(runs: dict[str, list[Run]]) -> bool:
    """Prints the comparison, and tells whether Wigwag's run is sound."""
    ours, gloo = runs["wigwag"][0], runs["gloo"][0]
    steps = len(ours.losses)
    print(f"{'step':>6} {'wigwag':>10} {'gloo':>10}")
    for step in sorted({*range(0, steps, max(1, steps // 10)), steps - 1}):
        print(f"{step + 1:>6} {ours.losses[step]:>10.5f} {gloo.losses[step]:>10.5f}")
    print(f"{'ms':>6} {1e3 * ours.step_seconds:>10.2f} {1e3 * gloo.step_seconds:>10.2f}  per step")

    gap = (torch.tensor(ours.losses) - torch.tensor(gloo.losses)).abs().max().item()
    checks = {
        "the loss falls": ours.losses[-1] < 0.9 * ours.losses[0],
        f"it follows Gloo's (largest gap {gap:.1e})": gap < TOLERANCE,
        "all ranks end with identical weights": len({run.weights for run in runs["wigwag"]}) == 1,
    }
    for claim, holds in checks.items():
        print(f"{'ok    ' if holds else 'FAILED'} {claim}")
    return all(checks.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--text", type=Path, help=f"default: {SYSTEM_TEXT}")
    args = parser.parse_args()
    if min(args.ranks, args.steps, args.width, args.layers) < 1 or args.width % HEADS:
        parser.error(f"numbers must be positive, and --width a multiple of {HEADS}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if args.text is None:
        args.text = SYSTEM_TEXT if SYSTEM_TEXT.is_file() else Path(pydoc_data.topics.__file__)
    if not args.text.is_file() or args.text.stat().st_size <= CONTEXT:
        parser.error(f"{args.text} must be a file of more than {CONTEXT} bytes")
    return args


def main() -> int:
    args = parse_arguments()
    text = args.text.read_bytes()
    size = sum(p.numel() for p in Transformer(args.width, args.layers).parameters())
    print(f"{size:,} parameters, {args.ranks} ranks on {args.device}, learning {args.text}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spawn(run_rank, (text, folder, args), nprocs=args.ranks)
        runs = {
            backend: [
                Run(**json.loads((folder / f"{backend}-{rank}.json").read_text()))
                for rank in range(args.ranks)
            ]
            for backend in BACKENDS
        }
    return 0 if report(runs) else 1


if __name__ == "__main__":
    sys.exit(main())
