#!/usr/bin/env python3
"""Times tensor-parallel decoding of GPT-2 (124M, random weights) on the CPU, in bfloat16.

    python examples/bench_decoding.py [--ranks 4] [--deepspeed]

It starts its own ranks, each with one thread. They divide the heads, the hidden units and the
vocabulary, so a token takes two allreduces a layer and one for the logits. The contenders take
turns in the same processes, after their logits have been checked against the whole model's. It
prints the median tokens a second, and the time over that of the same work with no communication.
"barrier" only spins until all ranks have come, which is the least that any library costs.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn
from torch.nn import functional

WIDTH, HEADS = 768, 12
HEAD_WIDTH = WIDTH // HEADS
Allreduce = Callable[[torch.Tensor], object]


def share_of_weights(
    shape: tuple[int, ...], dim: int, rank: int, ranks: int, generator: torch.Generator
) -> torch.Tensor:
    whole = 0.02 * torch.randn(shape, generator=generator)
    return whole.tensor_split(ranks, dim)[rank].bfloat16().contiguous()


class Layer:
    def __init__(self, rank: int, ranks: int, tokens: int, generator: torch.Generator) -> None:
        share = (rank, ranks, generator)
        self.attend = share_of_weights((3, WIDTH, WIDTH), 1, *share).flatten(0, 1)
        self.merge = share_of_weights((WIDTH, WIDTH), 1, *share)
        self.widen = share_of_weights((4 * WIDTH, WIDTH), 0, *share)
        self.narrow = share_of_weights((WIDTH, 4 * WIDTH), 1, *share)
        self.cache = torch.zeros(2, 1, HEADS // ranks, tokens, HEAD_WIDTH, dtype=torch.bfloat16)

    def step(self, x: torch.Tensor, position: int, allreduce: Allreduce) -> torch.Tensor:
        found = (self.attend @ functional.layer_norm(x, [WIDTH])).view(3, 1, -1, HEAD_WIDTH)
        self.cache[:, :, :, position] = found[1:]
        keys, values = self.cache[:, :, :, : position + 1]
        heads = functional.scaled_dot_product_attention(found[0, :, :, None], keys, values)
        allreduce(part := self.merge @ heads.flatten())
        x = x + part
        hidden = functional.gelu(self.widen @ functional.layer_norm(x, [WIDTH]))
        allreduce(part := self.narrow @ hidden)
        return x + part


class Decoder:
    """One rank's share of the model."""

    def __init__(self, args: argparse.Namespace, rank: int, ranks: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self.words = share_of_weights((args.vocabulary, WIDTH), 0, 0, 1, generator)
        self.places = share_of_weights((args.tokens, WIDTH), 0, 0, 1, generator)
        self.layers = [Layer(rank, ranks, args.tokens, generator) for _ in range(args.layers)]
        self.own = slice(args.vocabulary * rank // ranks, args.vocabulary * (rank + 1) // ranks)

    def decode(self, tokens: int, allreduce: Allreduce, is_greedy: bool = True) -> torch.Tensor:
        """The last logits. Unless it is greedy, the text is fixed."""
        word = 0
        for position in range(tokens):
            x = self.words[word] + self.places[position]
            for layer in self.layers:
                x = layer.step(x, position, allreduce)
            logits = self.words.new_zeros(len(self.words))
            logits[self.own] = self.words[self.own] @ functional.layer_norm(x, [WIDTH])
            allreduce(logits)
            word = int(logits.argmax()) if is_greedy else position % len(logits)
        return logits


def time_decoding(decoder: Decoder, tokens: int, allreduce: Allreduce) -> float:
    """Seconds a token, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    decoder.decode(tokens, allreduce)
    seconds = torch.tensor((time.perf_counter() - start) / tokens)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def bare_barrier(arrivals: torch.Tensor, rank: int) -> Allreduce:
    """`arrivals` has a counter for each rank, in shared memory."""
    counts = memoryview(arrivals.numpy().data)

    def wait(tensor: torch.Tensor) -> None:
        counts[rank] += 1
        while min(counts) < counts[rank]:
            os.sched_yield()

    return wait


def allreduce_of_deepspeed() -> Allreduce:
    import deepspeed.comm  # type: ignore[import-not-found,import-untyped,unused-ignore]

    os.environ["LOCAL_SIZE"] = str(dist.get_world_size())  # or it would not use shared memory
    deepspeed.comm.init_distributed("gloo", auto_mpi_discovery=False)
    allreduce: Allreduce = torch.ops.deepspeed.inference_all_reduce_
    return allreduce


@torch.inference_mode()
def run_rank(rank: int, store: str, arrivals: torch.Tensor, args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("wigwag", init_method=store, rank=rank, world_size=args.ranks)
    gloo = dist.new_group(backend="gloo")
    assert isinstance(gloo, dist.ProcessGroup)
    contenders: dict[str, Allreduce] = {
        "none": lambda tensor: None,
        "barrier": bare_barrier(arrivals, rank),
        "wigwag": dist.all_reduce,
        "gloo": lambda tensor: dist.all_reduce(tensor, group=gloo),
    }
    if args.deepspeed:
        contenders["deepspeed"] = allreduce_of_deepspeed()

    decoder, checked = Decoder(args, rank, args.ranks), min(4, args.tokens)
    wanted = Decoder(args, 0, 1).decode(checked, contenders["none"], is_greedy=False).float()
    for name, allreduce in contenders.items():
        error = decoder.decode(checked, allreduce, is_greedy=False) - wanted
        if name not in ("none", "barrier") and not error.norm() < 0.05 * wanted.norm():
            raise RuntimeError(f"with {name}, the logits are not those of the whole model")

    turns = [
        [time_decoding(decoder, args.tokens, allreduce) for allreduce in contenders.values()]
        for _ in range(args.turns)
    ]
    if rank == 0:
        print(f"{'':>10} {'tokens/s':>9} {'/ none':>7}")
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        for name, seconds in zip(contenders, medians, strict=True):
            print(f"{name:>10} {1 / seconds:>9.1f} {seconds / medians[0]:>7.2f}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--deepspeed", action="store_true", help="also its shared-memory allreduce")
    numbers = {"ranks": 4, "layers": 12, "vocabulary": 50257, "tokens": 32, "turns": 9}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if min(getattr(args, name) for name in numbers) < 1 or HEADS % args.ranks:
        parser.error(f"numbers must be positive, and --ranks must divide {HEADS}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"torch {torch.__version__}, {args.ranks} ranks", flush=True)
    arrivals = torch.zeros(args.ranks, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call,unused-ignore]
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (f"file://{folder}/store", arrivals, args), nprocs=args.ranks)


if __name__ == "__main__":
    main()
