"""Each program of programs/ runs on Gloo, and then unedited with WIGWAG_REPLACE=gloo."""

from pathlib import Path

import pytest
import torch
from isolated import run_isolated

PROGRAMS = Path(__file__).with_name("programs")
RANKS = 2
TORCHRUN = ["-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
ON_CPU["RAY_USAGE_STATS_ENABLED"] = "0"

# With no such transport Gloo cannot start (test/python/test_replace.py checks that). So a program
# that succeeds has had all of its groups from Wigwag.
SWITCH = {"WIGWAG_REPLACE": "gloo", "GLOO_DEVICE_TRANSPORT": "none"}
ANNOUNCEMENT = "wigwag: serving torch's gloo backend"

COMMANDS = {
    "trainer": [*TORCHRUN, PROGRAMS / "with_trainer.py"],
    "accelerate": [*TORCHRUN, PROGRAMS / "with_accelerate.py"],
    "tp_plan": [*TORCHRUN, PROGRAMS / "with_tp_plan.py"],
    "lightning": [PROGRAMS / "with_lightning.py"],
    **{f"zero{n}": [*TORCHRUN, PROGRAMS / "with_deepspeed.py", n] for n in (1, 2, 3)},
    "ray_train": [PROGRAMS / "with_ray_train.py"],
    "checkpoint_thread": [*TORCHRUN, PROGRAMS / "with_async_checkpoints.py", "thread"],
    "checkpoint_process": [*TORCHRUN, PROGRAMS / "with_async_checkpoints.py", "process"],
}


def run(name: str, folder: Path, **variables: str) -> tuple[list[dict[str, torch.Tensor]], str]:
    folder.mkdir()
    status, output = run_isolated(*COMMANDS[name], folder=folder, **ON_CPU, **variables)
    assert status == 0, output
    return [torch.load(folder / f"result{rank}.pt") for rank in range(RANKS)], output


@pytest.mark.parametrize("name", COMMANDS)
def test_it_uses_wigwag_and_gets_gloos_result(tmp_path: Path, name: str) -> None:
    want, gloo_output = run(name, tmp_path / "gloo")
    got, output = run(name, tmp_path / "wigwag", **SWITCH)
    assert ANNOUNCEMENT not in gloo_output
    # The processes that save checkpoints are a second job.
    assert output.count(ANNOUNCEMENT) == 1 + (name == "checkpoint_process"), output
    assert all(want)
    # A sum of two has no order, so the bits are the same.
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    # The ranks had different data, so they agree only if they communicated.
    torch.testing.assert_close(got[0], got[1], rtol=0, atol=0)
