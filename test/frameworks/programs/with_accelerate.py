import tiny
import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
model = tiny.language_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
batches = DataLoader(tiny.sentences(), batch_size=4, shuffle=True)
model, optimizer, batches = accelerator.prepare(model, optimizer, batches)
losses = []
for batch in batches:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()))
tiny.save_result({**accelerator.unwrap_model(model).state_dict(), "losses": torch.stack(losses)})
accelerator.end_training()
