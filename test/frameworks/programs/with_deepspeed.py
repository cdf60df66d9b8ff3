import sys

import deepspeed
import tiny
import torch

deepspeed.init_distributed("gloo")
model = tiny.language_model()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "zero_optimization": {"stage": int(sys.argv[1]), "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
}
config["zero_optimization"] |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
engine, _, batches, _ = deepspeed.initialize(
    model=model, optimizer=optimizer, training_data=tiny.sentences(), config=config
)
for batch in batches:
    engine.backward(engine(**batch).loss)
    engine.step()
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    tiny.save_result(dict(model.named_parameters()))
