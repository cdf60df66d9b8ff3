from typing import Any

import lightning
import tiny
import torch
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = tiny.language_model()

    def training_step(self, batch: Any) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.5)


module = Module()
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, enable_progress_bar=False
)
trainer.fit(module, DataLoader(tiny.sentences(), batch_size=4))
tiny.save_result({**module.state_dict(), "loss": trainer.callback_metrics["loss"]})
trainer.strategy.barrier()
