"""The flags between a stream and the host. An example runs them in a graph."""

import gc
import time
from datetime import timedelta

import pytest
import torch
import wigwag
from ranks import same


def pinned(value: int = 0) -> torch.Tensor:
    return torch.tensor([value]).pin_memory()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (torch.zeros(1, dtype=torch.int32), "flag must be torch.int64"),
        (torch.zeros(2, dtype=torch.int64), "flag must have one element"),
        (torch.zeros(1, dtype=torch.int64), "flag is not in pinned memory"),
        (torch.zeros(1, dtype=torch.int64, device="meta"), "flag is on meta"),
    ],
)
def test_a_wrong_flag_is_refused(flag: torch.Tensor, message: str) -> None:
    for call in (wigwag.write_flag, wigwag.wait_flag):
        with pytest.raises(wigwag.ArgumentError, match=message):
            call(flag, torch.tensor([1]))


def test_cpu_tensors_are_refused() -> None:
    with pytest.raises(wigwag.ArgumentError, match="seq must be a CUDA tensor"):
        wigwag.seq_add_one(torch.tensor([1]))
    with pytest.raises(wigwag.ArgumentError, match="not in pinned memory"):
        wigwag.map_pinned_tensor(torch.tensor([1]))


@pytest.mark.gpu
def test_a_stream_waits_for_the_host_and_answers() -> None:
    go, done, seq = pinned(), pinned(), torch.tensor([4], device="cuda")
    wigwag.write_flag(pinned(), seq)  # loads the kernel, which cannot happen during a wait
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        wigwag.seq_add_one(seq)
        wigwag.wait_flag(go, seq, timeout=timedelta(seconds=30))
        wigwag.write_flag(done, seq)
    go.fill_(4)
    time.sleep(0.1)
    assert done.item() == 0
    go.fill_(5)
    torch.cuda.synchronize()
    assert done.item() == 5


@pytest.mark.gpu
@pytest.mark.parametrize("aborted", [False, True])
def test_a_wait_ends_at_its_deadline_or_on_abort(aborted: bool) -> None:
    flag, abort, failed = pinned(), pinned(int(aborted)), pinned()
    timeout = timedelta(minutes=30) if aborted else timedelta(milliseconds=20)
    seq = torch.tensor([1], device="cuda")
    wigwag.wait_flag(flag, seq, timeout=timeout, abort=abort, failed=failed)
    torch.cuda.synchronize()
    assert failed.item() == 1


@pytest.mark.gpu
def test_a_mapped_tensor_shares_and_keeps_the_memory() -> None:
    host = torch.arange(12).reshape(3, 4).pin_memory()
    column = wigwag.map_pinned_tensor(host[:, 1])
    column += 100
    torch.cuda.synchronize()
    same(host[:, 1], torch.tensor([101, 105, 109]))
    del host
    gc.collect()
    torch.zeros(3, 4, dtype=torch.int64).pin_memory()
    assert column.is_cuda and column.tolist() == [101, 105, 109]
