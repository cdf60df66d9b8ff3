"""WIGWAG_REPLACE. It acts while torch is imported, so each test is a program of its own."""

import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
from test_programs import launch, outcomes

ANNOUNCEMENT = "wigwag: serving torch's gloo backend, because WIGWAG_REPLACE=gloo\n"
SWITCH = {"WIGWAG_REPLACE": "gloo", "GLOO_DEVICE_TRANSPORT": "none"}  # Gloo itself cannot start

PRELUDE = """
import datetime, os, signal, sys, torch, torch.distributed as dist
def start(backend=None, name="store", **options):
    store = dist.FileStore(f"{folder}/{name}", size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, **options)
def server(group=None):
    backend = (group or dist.group.WORLD)._get_backend(torch.device("cpu"))
    return getattr(backend, "wrapped_pg", backend)
def check(group=None, ranks=None, served_by="wigwag"):
    data = torch.arange(5.0) * (rank + 1)
    dist.all_reduce(data, group=group)
    assert data.equal(torch.arange(5.0) * sum(r + 1 for r in ranks or range(size))), data
    assert server(group).name() == served_by, server(group).name()
children = []
for rank in range(size):
    children.append(os.fork())
    if children[-1] == 0:
        break
else:
    while children:
        child, status = os.wait()
        children.remove(child)
        if status != 0:  # the others may wait for it in torch's store, for half an hour
            print(f"a rank ended with status {os.waitstatus_to_exitcode(status)}", flush=True)
            for other in children:
                os.kill(other, signal.SIGKILL)
            os._exit(1)
    os._exit(0)
"""


def run(body: str, folder: Path, size: int = 2, **variables: str) -> str:
    """The output of `size` ranks, which must succeed."""
    script = f"folder, size = {str(folder)!r}, {size}\n{PRELUDE}{textwrap.dedent(body)}"
    ((status, output),) = outcomes(launch("-c", script, GLOO_SOCKET_IFNAME="lo", **variables))
    assert status == 0, output
    return output


def test_it_serves_every_way_of_asking_for_gloo_and_says_so_once(tmp_path: Path) -> None:
    body = """
        import json
        from torch.distributed.device_mesh import init_device_mesh
        for index, name in enumerate(["gloo", "GLOO", dist.Backend.GLOO, "cpu:gloo"]):
            start(name, index)
            assert dist.group.WORLD.name() == "gloo"
            check()
            dist.destroy_process_group()
        if torch.__version__ >= "2.16":  # 2.11 takes only accelerators
            start(device_id=torch.device("cpu", 0), name="by device")
            check()
            dist.destroy_process_group()
        if not torch.cuda.is_available():
            start(name="by default")
            check()
            dist.destroy_process_group()

        start("gloo")
        assert dist.get_backend() == "gloo" and isinstance(server(), dist.ProcessGroupGloo)
        dist.monitored_barrier()
        check(dist.new_group())
        ends = dist.new_group([0, 3], backend="gloo")
        if rank in (0, 3):
            check(ends, [0, 3])
        mesh = init_device_mesh("cpu", (2, 2))
        check(mesh.get_group(0), [rank % 2, rank % 2 + 2])
        check(mesh.get_group(1), [rank & 2, rank | 1])

        pair = dist.new_group([1, 3], group_desc="odd")
        if rank in (1, 3):
            try:
                dist.all_reduce(torch.ones(rank), group=pair)
                sys.exit("the mismatch went unseen")
            except dist.DistBackendError as error:
                assert f'on rank {rank} in group "odd" [1, 3]' in str(error), error
        dist.barrier()
        if hasattr(torch._C._distributed_c10d, "_reset_fr_trace"):
            dump = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())
            last = [(e["profiling_name"], e["state"]) for e in dump["entries"][-2:]]
            assert last[0][0] == "c10d:all_reduce" and last[1] == ("c10d:barrier", "completed")
    """
    assert run(body, tmp_path, 4, **SWITCH) == ANNOUNCEMENT


def test_gloos_options_and_constructors_give_their_timeout(tmp_path: Path) -> None:
    body = """
        from torch._C._distributed_c10d import ProcessGroupGloo
        assert ProcessGroupGloo is dist.ProcessGroupGloo is dist.distributed_c10d.ProcessGroupGloo
        seconds = lambda count: datetime.timedelta(seconds=count)
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(interface="lo")]
        options._timeout, options._threads = seconds(77), 4
        for index, (args, kwargs) in enumerate([
            ([options], {}), ([], {"options": options}),
            ([seconds(77)], {}), ([], {"timeout": 77.0})
        ]):
            store = dist.FileStore(f"{folder}/{index}", size)
            backend = ProcessGroupGloo(store, rank, size, *args, **kwargs)
            assert (backend.name(), backend.options._timeout) == ("wigwag", seconds(77))
            group = dist.ProcessGroup(store, rank, size)  # as vLLM makes one
            group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
            group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
            data = torch.arange(3) + rank
            group.allreduce(data).wait()
            assert data.tolist() == [1, 3, 5]
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)

        class Derived(ProcessGroupGloo):
            pass
        derived = Derived(dist.FileStore(f"{folder}/derived", size), rank, size)
        assert derived.name() == "gloo" and isinstance(derived, ProcessGroupGloo)
        assert not isinstance(backend, Derived)

        start("gloo", pg_options=options)
        check(dist.new_group(backend="gloo", pg_options=options))
        dist.distributed_c10d._set_pg_timeout(seconds(99))
        assert server().options._timeout == seconds(99)
    """
    assert run(body, tmp_path, WIGWAG_REPLACE="gloo").count(ANNOUNCEMENT) == 1


def test_what_is_neither_a_timeout_nor_options_is_refused(tmp_path: Path) -> None:
    body = """
        import wigwag
        for name in ("timeout", "options"):
            try:
                dist.ProcessGroupGloo(dist.HashStore(), 0, 1, **{name: "5"})
            except wigwag.ArgumentError as error:
                print(error)
    """
    output = run(body, tmp_path, 1, **SWITCH)
    assert re.fullmatch(r"the timeout must be .*'5'\nthe options must be .*'5'\n", output)


def test_ddp_trains_on_a_group_that_is_still_called_gloo(tmp_path: Path) -> None:
    body = """
        start("gloo")
        for group in (dist.group.WORLD, dist.new_group()):
            assert group.name() == group._get_backend_name() == "gloo"
            group._get_sequence_number_for_group()
            layer = torch.nn.Linear(3, 1)
            model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
            model(torch.arange(3.0) + 2 * rank).sum().backward()
            assert layer.weight.grad.tolist() == [[1, 2, 3]]
        assert dist.new_group(backend="wigwag").name() == "custom"
    """
    assert run(body, tmp_path, **SWITCH) == ANNOUNCEMENT


def test_a_group_keeps_the_backend_of_its_other_device_or_is_refused(tmp_path: Path) -> None:
    body = """
        import wigwag
        made = []
        def create(store, rank, size, timeout):
            made.append(dist.ProcessGroupGloo(store, rank, size, timeout))
            return made[-1]
        dist.Backend.register_backend("other", create, devices=["xpu"])
        start("cpu:gloo,xpu:other")
        check()
        assert dist.group.WORLD._get_backend(torch.device("xpu")) is made[0] is not server()
        try:
            dist.new_group(backend="cpu:gloo,cuda:ucc")
        except wigwag.ArgumentError as error:
            print(error)
    """
    assert run(body, tmp_path, **SWITCH).count("each need a group of their own") == 2


def test_it_serves_rpc_and_torchs_debug_checks(tmp_path: Path) -> None:
    body = """
        from torch.distributed.rpc.backend_registry import _init_process_group
        group = _init_process_group(dist.FileStore(f"{folder}/rpc", size), rank, size)
        group.barrier().wait()
        assert group.name() == "wigwag"
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        start("gloo")
        check()
        check(dist.new_group())
    """
    assert run(body, tmp_path, **SWITCH) == ANNOUNCEMENT


def test_it_serves_children_that_are_spawned(tmp_path: Path) -> None:
    program = tmp_path / "program.py"
    program.write_text(f"""
import torch, torch.distributed as dist
def run(rank):
    dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=2)
    data = torch.arange(3) + rank
    dist.all_reduce(data)
    assert data.tolist() == [1, 3, 5]
if __name__ == "__main__":
    torch.multiprocessing.spawn(run, nprocs=2)
""")
    assert outcomes(launch(program, **SWITCH)) == [(0, ANNOUNCEMENT)]


def test_a_job_that_asked_for_gloo_can_shrink_and_make_groups(tmp_path: Path) -> None:
    body = """
        import wigwag
        start("gloo")
        check()
        if rank == 0:
            os._exit(0)
        try:
            dist.barrier()
            raise AssertionError("the barrier passed")
        except wigwag.PeerError as error:
            assert error.ranks == (0,)
        assert wigwag.shrink() == [0]
        check(ranks=[1, 2, 3])
        ends = dist.new_group([0, 2])
        if rank != 2:
            check(ends, [1, 3])
        dist.barrier()
    """
    run(body, tmp_path, 4, **SWITCH)


def test_a_newcomer_without_the_switch_is_told_to_set_it(tmp_path: Path) -> None:
    body = """
        import wigwag
        store = dist.FileStore(f"{folder}/grow", -1)
        if rank == 0:
            os.environ["WIGWAG_REPLACE"] = "gloo"
            wigwag._replace.install()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            wigwag.grow(store, 1)
            store.wait(["told"])
        else:
            try:
                wigwag.join(store)
            except wigwag.ArgumentError as error:
                print(error)
            store.set("told", "")
    """
    assert "the job runs with WIGWAG_REPLACE=gloo, so set it here too" in run(body, tmp_path)


@pytest.mark.parametrize("value", [None, "", " "])
def test_without_it_gloo_is_gloo(tmp_path: Path, value: str | None) -> None:
    assert "WIGWAG_REPLACE" not in os.environ
    body = """
        registers_late = hasattr(dist.Backend, "_ensure_backend_registered")
        if registers_late and not os.environ.get("WIGWAG_REPLACE"):
            assert "wigwag" not in sys.modules
        import wigwag
        assert dist.ProcessGroupGloo.__base__ is torch._C._distributed_c10d.Backend
        start("gloo")
        check(served_by="gloo")
        assert dist.new_group(backend="cpu:gloo").name() == "gloo"
        assert "wigwag._C" not in sys.modules
    """
    variables = {} if value is None else {"WIGWAG_REPLACE": value}
    assert "wigwag" not in run(body, tmp_path, **variables)


def test_gloo_itself_cannot_start_in_these_tests(tmp_path: Path) -> None:
    with pytest.raises(AssertionError, match="gloo device"):
        run('start("gloo")', tmp_path, 1, GLOO_DEVICE_TRANSPORT=SWITCH["GLOO_DEVICE_TRANSPORT"])


@pytest.mark.parametrize(
    ("imports", "autoload"), [("wigwag._backend, torch", "1"), ("torch, wigwag", "0")]
)
def test_it_applies_when_the_program_imports_wigwag(imports: str, autoload: str) -> None:
    script = f"""
import {imports}, torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""
    program = launch("-c", script, TORCH_DEVICE_BACKEND_AUTOLOAD=autoload, **SWITCH)
    assert outcomes(program) == [(0, ANNOUNCEMENT)]


def test_case_and_spaces_are_ignored_and_the_line_can_be_turned_off(tmp_path: Path) -> None:
    variables = SWITCH | {"WIGWAG_REPLACE": " Gloo ", "WIGWAG_LOG": "off"}
    assert run('start("gloo"); check()', tmp_path, **variables) == ""


@pytest.mark.parametrize("value", ["mpi", "1", "nccl,mpi"])
def test_a_bad_value_fails_the_first_group_and_not_the_import(tmp_path: Path, value: str) -> None:
    body = """
        import wigwag
        for make in (start, lambda: dist.ProcessGroupGloo(dist.HashStore(), 0, 1)):
            try:
                make()
            except wigwag.ArgumentError as error:
                print(error)
    """
    output = run(body, tmp_path, 1, WIGWAG_REPLACE=value)
    assert len(re.findall(f'^WIGWAG_REPLACE is "{value}", but it takes gloo', output, re.M)) == 2


# With no GPU, NCCL's name is given CPU tensors, which NCCL itself would refuse.
needs_nccl = pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs NCCL")
WITHOUT_A_GPU = """
        c10d = dist.distributed_c10d
        c10d._nccl2_device = lambda options: None  # newer torch first looks for one
        seconds = lambda count: datetime.timedelta(seconds=count)
        on_gpu = lambda group=None: (group or dist.group.WORLD)._get_backend(torch.device("cuda"))
"""


def run_for_nccl(body: str, folder: Path, size: int, value: str, **variables: str) -> list[str]:
    """The names of the backends that were announced."""
    variables |= {"WIGWAG_REPLACE": value, "CUDA_VISIBLE_DEVICES": ""}
    output = run(WITHOUT_A_GPU + body, folder, size, **variables)
    return re.findall(f"serving torch's (.*) backend, because WIGWAG_REPLACE={value}\n", output)


@needs_nccl
def test_it_serves_nccl_by_name_and_with_its_options_and_leaves_gloo(tmp_path: Path) -> None:
    body = """
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 4
        start("nccl", "first", pg_options=options, timeout=seconds(77))
        assert dist.get_backend() == dist.group.WORLD.name() == "nccl"
        assert on_gpu().name() == "wigwag" and isinstance(on_gpu(), dist.ProcessGroupNCCL)
        assert on_gpu().options._timeout == seconds(77)
        assert c10d._get_object_coll_device() == "cuda"
        assert c10d._get_all_pg_configs()[0]["pg_size"] == size
        c10d._set_pg_timeout(seconds(88))
        c10d._add_ephemeral_timeout_for_all_pgs(seconds(11))
        assert on_gpu().options._timeout == seconds(88)
        check(dist.new_group(backend="gloo"), served_by="gloo")

        dist.group.WORLD.bound_device_id = torch.device("cuda", 0)
        asked_for = ["nccl"][: c10d._get_split_source.__wrapped__.__code__.co_argcount - 1]
        assert c10d._get_split_source(dist.group.WORLD, *asked_for) is None
        dist.group.WORLD.bound_device_id = None
        for group in dist.new_group(), dist.new_group(pg_options=options):
            assert on_gpu(group).options._timeout == seconds(600)
            assert group not in getattr(c10d._world, "pg_flight_recorder_hooks", {})
        half = dist.group.WORLD.split_group([rank], opts=options, group_name=f"half{rank}")
        assert (on_gpu(half).name(), half.size()) == ("wigwag", 1)
        check(dist.new_group(backend="cpu:nccl"))

        backend = dist.ProcessGroupNCCL(dist.FileStore(f"{folder}/own", size), rank, size, options)
        data = torch.arange(3) + rank
        backend.allreduce(data).wait()
        assert data.tolist() == [1, 3, 5]
        c10d._abort_process_group()
        assert not dist.is_initialized()
    """
    assert run_for_nccl(body, tmp_path, 2, "nccl") == ["nccl"]


@needs_nccl
def test_a_group_of_both_names_keeps_two_backends_through_a_shrink(tmp_path: Path) -> None:
    body = """
        import wigwag
        def check_both(ranks, group=None):
            assert on_gpu(group).name() == "wigwag" and on_gpu(group) is not server(group)
            assert on_gpu(group).options._timeout == seconds(123)
            data = torch.arange(3) + rank
            on_gpu(group).allreduce(data).wait()
            assert data.equal(torch.arange(3) * len(ranks) + sum(ranks))
            check(group, ranks)
        start("cuda:nccl,cpu:gloo")
        check_both([0, 1, 2])
        # One survivor's next call could otherwise fail the other's last.
        (meeting := dist.FileStore(f"{folder}/meeting", size)).set(str(rank), "is done")
        if rank == 0:
            meeting.wait(["1", "2"])
            os._exit(0)
        try:
            check()
            raise AssertionError("the call passed")
        except wigwag.PeerError:
            assert wigwag.shrink() == [0] and wigwag.finished_before_shrink() == 1
        check_both([1, 2])
        check_both([1, 2], dist.new_group())
    """
    variables = {"WIGWAG_TIMEOUT": "123", "GLOO_DEVICE_TRANSPORT": "none"}
    assert {*run_for_nccl(body, tmp_path, 3, "gloo,nccl", **variables)} == {"gloo", "nccl"}
