import os
import tempfile

import ray
import ray.train.torch
import tiny
import torch
from ray.train import RunConfig, ScalingConfig
from torch.utils.data import DataLoader


def train(config: dict[str, str]) -> None:
    original = tiny.language_model()
    model = ray.train.torch.prepare_model(original)
    batches = ray.train.torch.prepare_data_loader(DataLoader(tiny.sentences(), batch_size=4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for batch in batches:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tiny.save_result(original.state_dict(), config["folder"])


with tempfile.TemporaryDirectory() as scratch:  # a short path, since it gets Ray's sockets
    ray.init(
        address="local",
        num_cpus=3,
        include_dashboard=False,
        object_store_memory=100 << 20,
        runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(os.path.abspath(__file__))}},
        _temp_dir=scratch,
    )
    ray.train.torch.TorchTrainer(
        train,
        train_loop_config={"folder": os.getcwd()},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=os.path.abspath("output")),
    ).fit()
    ray.shutdown()
