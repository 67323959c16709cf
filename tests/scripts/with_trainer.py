"""Fine-tunes a small BERT with transformers' Trainer, and evaluates it."""

import torch
import transformers

transformers.set_seed(0)
config = transformers.BertConfig(
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    intermediate_size=64,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    initializer_range=0.2,
)
model = transformers.BertForSequenceClassification(config)
data = [
    {
        "input_ids": torch.randint(64, (8,)),
        "attention_mask": (torch.arange(8) < 5 + i % 4).long(),
        "labels": i % 2,
    }
    for i in range(16)
]
arguments = transformers.TrainingArguments(
    torch_compile=True,
    tf32=False,
    num_train_epochs=1,
    per_device_train_batch_size=4,
    per_device_eval_batch_size=4,
    optim="sgd",
    learning_rate=0.1,
    logging_steps=1,
    save_strategy="no",
)
trainer = transformers.Trainer(model, arguments, train_dataset=data)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
result = losses, trainer.predict(data).predictions, model.state_dict()
