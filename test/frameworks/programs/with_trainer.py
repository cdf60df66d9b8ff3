import tiny
import torch
from transformers import Trainer, TrainingArguments

model = tiny.language_model()
arguments = TrainingArguments(
    output_dir="output",
    use_cpu=True,
    per_device_train_batch_size=4,
    num_train_epochs=1,
    optim="sgd",
    learning_rate=0.5,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=tiny.sentences(), eval_dataset=tiny.sentences(6))
trainer.train()
logits = trainer.predict(tiny.sentences(6)).predictions
tiny.save_result({**model.state_dict(), "logits": torch.from_numpy(logits)})
