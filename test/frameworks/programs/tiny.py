"""The model, the data and the output that the programs of this folder share.

They are ordinary programs of their frameworks. None of them knows which library is behind Gloo.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch

VOCABULARY, TOKENS = 64, 8


def language_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return LlamaForCausalLM(config)


def sentences(count: int = 32) -> list[dict[str, torch.Tensor]]:
    rows = torch.randint(VOCABULARY, (count, TOKENS), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in rows]


def save_result(tensors: Mapping[str, torch.Tensor], folder: str = ".") -> None:
    result = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    torch.save(result, os.path.join(folder, f"result{torch.distributed.get_rank()}.pt"))
