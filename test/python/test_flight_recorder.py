"""torch's flight recorder, and its analyser."""

import json
import logging
import pickle
import socket
from contextlib import closing
from datetime import timedelta
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
import wigwag
from programs import launch, outcomes
from ranks import Rank
from torch._C import _distributed_c10d as c10d

pytestmark = [
    pytest.mark.jobs("cpu3"),
    pytest.mark.skipif(not hasattr(c10d, "_reset_fr_trace"), reason="its recorder is private"),
]


def entries(**options: Any) -> list[dict[str, Any]]:
    return pickle.loads(c10d._dump_fr_trace(**options))["entries"]


def states() -> list[tuple[str, str]]:
    return [(entry["profiling_name"], entry["state"]) for entry in entries()]


def make_every_collective(me: Rank, group: Any) -> None:
    def parts() -> list[torch.Tensor]:
        return list(me.all(3, 2))

    at_root = parts() if me.rank == 1 else None
    dist.all_reduce(me.mine(3, 2), group=group)
    dist.all_reduce_coalesced([me.mine(3, 2), me.mine(5)], group=group)
    dist.broadcast(me.mine(4).long(), 1, group, async_op=True).wait()
    dist.reduce(me.mine(2, 3).t(), 1, group=group)
    dist.all_gather(parts(), me.mine(3, 2), group)
    dist.all_gather_into_tensor(me.blank(9, 2), me.mine(3, 2), group)
    dist.all_gather_coalesced([[part] for part in parts()], [me.mine(3, 2)], group)
    dist.gather(me.mine(3, 2), at_root, 1, group)
    dist.scatter(me.blank(3, 2), at_root, 1, group)
    dist.reduce_scatter(me.blank(3, 2), parts(), group=group)
    dist.reduce_scatter_tensor(me.blank(3, 2), me.mine(9, 2), group=group)
    dist.all_to_all_single(me.blank(6), me.mine(6), group=group)
    dist.all_to_all(parts(), parts(), group)
    with dist._coalescing_manager(group):
        dist.all_gather_into_tensor(me.blank(9, 2), me.mine(3, 2), group)
    with dist._coalescing_manager(group):
        dist.reduce_scatter_tensor(me.blank(3, 2), me.mine(9, 2), group=group)
    dist.barrier(group)


def test_the_entries_are_those_that_gloo_makes(me: Rank) -> None:
    def entries_of(backend: str) -> list[dict[str, Any]]:
        group = dist.new_group(backend=backend, timeout=timedelta(seconds=70), group_desc="all")
        c10d._reset_fr_trace()
        make_every_collective(me, group)
        for source in me.previous, None:
            sent = dist.isend(me.mine(7), me.next, group)
            dist.recv(me.blank(7), source, group)
            sent.wait()
        made = entries()
        for entry in made:
            assert entry.pop("process_group") == (group.group_name, "all")
            assert bool(entry.pop("frames")) == (backend == "gloo")
            entry["profiling_name"] = entry["profiling_name"].partition(":")[2]
        return made

    ours, gloos = entries_of("wigwag"), entries_of("gloo")
    assert len(ours) == 20
    for entry, model in zip(ours, gloos, strict=True):
        assert entry.keys() == model.keys() and entry["state"] == "completed" and entry["retired"]
        assert 0 < entry["time_created_ns"] <= entry["time_discovered_completed_ns"]
        # Gloo's threads mark its entries, and may not have got to it yet.
        own = ("time_", "pg_id", "state", "retired")
        assert [k for k in entry if entry[k] != model[k] and not k.startswith(own)] == [], model


@pytest.mark.jobs("cpu3", "cuda3")
def test_a_call_is_scheduled_until_it_has_ended_in_every_kind_of_dump(me: Rank) -> None:
    c10d._reset_fr_trace()
    dist.all_reduce(me.mine(1))
    dist.barrier()
    done = [("c10d:all_reduce", "completed"), ("c10d:barrier", "completed")]
    if me.rank != 0:
        me.barrier()
    work = dist.all_reduce(me.mine(9), async_op=True)
    if me.rank == 0:
        assert states() == [*done, ("c10d:all_reduce", "scheduled")]
        assert [entry["input_sizes"] for entry in entries(onlyActive=True)] == [[[9]]]
        assert len(entries(backend="wigwag")) == 3
        assert len(json.loads(c10d._dump_fr_trace_json())["entries"]) == 3
        (active,) = ask_debug_server(me.folder / "socket")["entries"]
        assert active["input_sizes"] == [[9]]
        me.barrier()
    work.wait(timedelta(seconds=60))
    assert states() == [*done, ("c10d:all_reduce", "completed")]


def ask_debug_server(path: Path) -> Any:
    server = c10d._WorkerServer(str(path))
    with closing(HTTPConnection("localhost")) as client:
        client.sock = socket.socket(socket.AF_UNIX)
        client.sock.connect(str(path))
        client.request("POST", "/handler/fr_trace_json")
        answer = json.load(client.getresponse())
    server.shutdown()
    return answer


def test_the_analyser_finds_a_missing_and_a_mismatched_call_and_nothing_else(me: Rank) -> None:
    from torch.distributed.flight_recorder import fr_trace

    me.start_group("analysed")
    skipped, mismatched = (dist.new_group([1, 2], group_desc="skipped"), dist.new_group())
    c10d._reset_fr_trace()
    make_every_collective(me, None)
    dist.all_reduce(torch.eye(4)[: me.rank + 1].sum(0).to_sparse())
    with pytest.raises(wigwag.MismatchError):
        dist.all_reduce(me.mine(5 if me.rank == 2 else 4), group=mismatched)
    if me.rank == 1:
        skipped.set_timeout(timedelta(seconds=0.1))
        with pytest.raises(wigwag.TimeoutError):
            dist.broadcast(me.mine(4), 2, skipped)
    dumps = me.folder / "dumps"
    dumps.mkdir(exist_ok=True)
    (dumps / f"rank_{me.rank}").write_bytes(c10d._dump_fr_trace())
    me.barrier()
    if me.rank != 0:
        return

    said = logging.FileHandler(me.folder / "said")
    logging.getLogger("Flight Recorder").addHandler(said)
    fr_trace.main([str(dumps), "--output", str(me.folder / "result")])
    calls = pickle.loads((me.folder / "result").read_bytes())[1].collectives
    *healthy, mismatch, missing = calls
    assert len(healthy) == 17 and all(c.pass_check and not c.missing_ranks for c in healthy)
    # It takes the rank whose file it has read first to be right.
    assert (mismatch.input_sizes, {*mismatch.mismatch_collectives}) in [
        ([[4]], {2}),
        ([[5]], {0, 1}),
    ]
    assert (missing.missing_ranks, missing.expected_ranks) == ({2}, {1, 2})
    assert (missing.collective_state, missing.pg_desc) == ("scheduled", "1:skipped")
    text = (me.folder / "said").read_text()
    assert "SIZE_OR_SYNTAX" in text and "missing ranks: {2}" in text and "unrecognized" not in text


def test_it_follows_torchs_settings_and_shares_the_ring_with_gloo(tmp_path: Path) -> None:
    script = """
import os, pickle, torch, torch.distributed as dist
def dump(**variables):
    if os.fork():
        return os.wait()
    os.environ.update(variables)
    dist.init_process_group("cpu:wigwag,cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
    gloo = dist.new_group(backend="gloo")
    for count in range(1, 9):
        dist.all_reduce(torch.ones(count), group=gloo if count % 4 == 3 else None)
    c10d = torch._C._distributed_c10d
    by_torchs_hook = c10d._dump_fr_trace.__wrapped__(backend="wigwag")
    assert not pickle.loads(by_torchs_hook)["entries"]
    c10d._dump_fr_trace_file(0, includeStackTraces=True)
    with open(os.environ["TORCH_FR_DUMP_TEMP_FILE"] + "0", "rb") as file:
        made = pickle.load(file)["entries"]
    callers = [{frame["name"] for frame in entry["frames"]} for entry in made]
    print([(e["input_sizes"][0][0], "dump" in c) for e, c in zip(made, callers)], flush=True)
    os._exit(0)
dump(TORCH_FR_BUFFER_SIZE="0")
dump(TORCH_FR_BUFFER_SIZE="3")
dump(TORCH_FR_BUFFER_SIZE="3", TORCH_INCLUDE_STACK_TRACE="1")
"""
    variables = {"TORCH_FR_DUMP_TEMP_FILE": f"{tmp_path}/rank_", "GLOO_SOCKET_IFNAME": "lo"}
    ((status, output),) = outcomes(launch("-c", script, **variables))
    assert status == 0 and output.splitlines() == [
        "[]",
        "[(6, False), (7, True), (8, False)]",
        "[(6, True), (7, True), (8, True)]",
    ]
