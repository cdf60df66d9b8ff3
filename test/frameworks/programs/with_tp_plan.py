import os

import tiny
import torch
from transformers import AutoModelForCausalLM

folder = f"model{os.environ['RANK']}"
tiny.language_model().save_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
weight = model.model.layers[0].mlp.up_proj.weight
shard = weight.to_local() if hasattr(weight, "to_local") else weight
assert len(shard) == model.config.intermediate_size // torch.distributed.get_world_size()

tokens = torch.stack([sentence["input_ids"] for sentence in tiny.sentences(4)])
output = model(input_ids=tokens, labels=tokens)
output.loss.backward()
gradient = model.model.norm.weight.grad + model.model.layers[0].input_layernorm.weight.grad
tiny.save_result({"logits": output.logits, "gradient": gradient})
