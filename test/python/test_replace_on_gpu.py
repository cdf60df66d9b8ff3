"""Programs that ask for NCCL, under WIGWAG_REPLACE. NCCL itself refuses ranks that share a GPU."""

import importlib.util
from pathlib import Path

import pytest
import torch.distributed as dist
from programs import variables_of_agent
from test_replace import run

pytestmark = pytest.mark.gpu
PROGRAMS = Path(__file__).parents[1] / "frameworks/programs"
ANNOUNCEMENT = "wigwag: serving torch's nccl backend"
ON_GPU = """
        gpu = torch.device("cuda", 0)
        def check_gpu(group=None, ranks=range(size)):
            data = torch.arange(5.0, device=gpu) * (rank + 1)
            dist.all_reduce(data, group=group)
            assert data.cpu().equal(torch.arange(5.0) * sum(r + 1 for r in ranks)), data
            assert (group or dist.group.WORLD)._get_backend(gpu).name() == "wigwag"
"""


def run_on_gpu(body: str, folder: Path, value: str = "nccl", **variables: str) -> None:
    output = run(ON_GPU + body, folder, WIGWAG_REPLACE=value, WIGWAG_TIMEOUT="100", **variables)
    assert output.count(ANNOUNCEMENT) == 1, output


@pytest.mark.parametrize("value", ["nccl", "gloo,nccl"])
def test_it_serves_every_way_of_asking_for_nccl(tmp_path: Path, value: str) -> None:
    body = """
        from torch.distributed.device_mesh import init_device_mesh
        torch.cuda.set_device(gpu)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        for index, (name, more) in enumerate([
            # First, since Gloo crashes in the split of a default group that is not its first.
            ("cpu:gloo,cuda:nccl", {"device_id": gpu}),
            ("nccl", {}), (None, {}), (None, {"device_id": gpu}), ("cpu:gloo,cuda:nccl", {}),
            ("nccl", {"device_id": gpu, "pg_options": options}),
        ]):
            print("starting", name, more, flush=True)
            start(name, index, **more)
            check_gpu()
            dist.barrier()
            dist.barrier(device_ids=[0])
            dist.all_gather_object(objects := [None] * size, {"rank": rank})
            assert objects == [{"rank": other} for other in range(size)]
            check_gpu(dist.new_group(pg_options=options if name == "nccl" else None))
            mesh = init_device_mesh("cuda", (1, size))
            check_gpu(mesh.get_group(0), [rank])
            check_gpu(mesh.get_group(1))
            if "device_id" in more:
                check_gpu(dist.split_group(split_ranks=[[0, 1]]))
            alone = dist.new_group([1])
            if rank == 1:
                check_gpu(alone, [1])
            if name == "cpu:gloo,cuda:nccl":
                check(served_by="wigwag" if "gloo" in os.environ["WIGWAG_REPLACE"] else "gloo")

            parts = [torch.arange(3.0, device=gpu) + rank + i for i in range(2)]
            with dist._coalescing_manager(device=gpu, async_ops=True) as manager:
                for part in parts:
                    dist.all_reduce(part)
            manager.wait()
            assert [part.tolist() for part in parts] == [[1, 3, 5], [3, 5, 7]]
            sent = torch.arange(3.0, device=gpu) + rank
            pair = [(dist.isend, sent), (dist.irecv, parts[0])]
            for work in dist.batch_isend_irecv([dist.P2POp(*op, 1 - rank) for op in pair]):
                work.wait()
            assert parts[0].tolist() == [1 - rank, 2 - rank, 3 - rank]
            dist.barrier()
            dist.destroy_process_group()
    """
    run_on_gpu(body, tmp_path, value)


def test_ddp_and_fsdp2_get_the_gradient_of_one_process(tmp_path: Path) -> None:
    body = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
        from torch.distributed.fsdp import fully_shard
        start("nccl", device_id=gpu)
        def make():
            torch.manual_seed(0)
            return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)).to(gpu)
        def gradients(model, inputs):
            model(inputs).square().mean().backward()
            return [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]
        rows = torch.arange(8.0 * size, device=gpu).reshape(size, 2, 4) / 8
        want = gradients(make(), rows)
        ddp = lambda: torch.nn.parallel.DistributedDataParallel(make(), device_ids=[0])
        torch.testing.assert_close(gradients(ddp(), rows[rank]), want)
        (compressed := ddp()).register_comm_hook(None, bf16_compress_hook)
        torch.testing.assert_close(gradients(compressed, rows[rank]), want, rtol=0.02, atol=0.02)
        sharded = make()
        for module in (*sharded, sharded):
            fully_shard(module)
        torch.testing.assert_close(gradients(sharded, rows[rank]), want)
        dist.destroy_process_group()
    """
    run_on_gpu(body, tmp_path)


def test_a_job_that_asked_for_both_can_shrink(tmp_path: Path) -> None:
    body = """
        import wigwag
        start("cpu:gloo,cuda:nccl", device_id=gpu)
        check_gpu()
        check()
        if rank == 1:
            os._exit(0)
        try:
            check_gpu()
            raise AssertionError("the call passed")
        except wigwag.PeerError:
            assert wigwag.shrink() == [1]
        check_gpu(ranks=[0])
        check(ranks=[0])
    """
    run_on_gpu(body, tmp_path, "gloo,nccl")


@pytest.mark.skipif(importlib.util.find_spec("accelerate") is None, reason="needs Accelerate")
@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
def test_hugging_faces_trainer_keeps_the_ranks_alike(tmp_path: Path) -> None:
    body = f"""
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0")
        sys.path.append({str(PROGRAMS)!r})
        import tiny
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments(
            f"{{folder}}/output{{rank}}", per_device_train_batch_size=4, num_train_epochs=1,
            optim="sgd", learning_rate=0.5, report_to="none", save_strategy="no", disable_tqdm=True,
        )
        Trainer(model := tiny.language_model(), arguments, train_dataset=tiny.sentences()).train()
        assert dist.get_backend() == "nccl"
        check_gpu()
        weights = model.lm_head.weight.detach().cpu()
        assert not weights.equal(tiny.language_model().lm_head.weight)
        dist.all_gather_object(everyones := [None] * size, weights)
        assert everyones[0].equal(everyones[1])
        dist.destroy_process_group()
    """
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    run_on_gpu(body, tmp_path, HF_HUB_OFFLINE="1", **variables_of_agent(store))
