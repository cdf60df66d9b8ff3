import sys

import tiny
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    dist.init_process_group("gloo")
    checkpoints = dist.new_group(backend="gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(tiny.language_model(), mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    saving = None
    for step, sentence in enumerate(tiny.sentences(8)[dist.get_rank() :: dist.get_world_size()]):
        model(**{name: tokens[None] for name, tokens in sentence.items()}).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if saving is not None:
            saving.result()
        saving = dcp.async_save(
            model.state_dict(),
            checkpoint_id=f"step{step}",
            process_group=checkpoints,
            async_checkpointer_type=AsyncCheckpointerType(sys.argv[1]),
        )
    saving.result()

    restored = fully_shard(tiny.language_model(), mesh=mesh).state_dict()
    dcp.load(restored, checkpoint_id=f"step{step}")
    for name, weight in model.state_dict().items():
        assert weight.to_local().equal(restored[name].to_local()), name
    tiny.save_result({name: weight.full_tensor() for name, weight in restored.items()})
    dist.destroy_process_group()


if __name__ == "__main__":  # the process that saves imports this file
    main()
