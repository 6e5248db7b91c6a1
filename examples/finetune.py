"""Fine-tunes a Llama with LoRA through Trainer. Needs transformers, accelerate and peft.

The weights and the data are random, so nothing is downloaded. Without a GPU the model is tiny, and stays with Inductor.
"""

import tempfile

import peft
import torch
import transformers

import cutlass_backend

# Trainer does not accept backend="cutlass". To leave a script unedited, start it with `cutlass-backend run` instead.
cutlass_backend.enable(every_mode=True)

width, layers, length = (2048, 2, 1024) if torch.cuda.is_available() else (128, 1, 16)
config = transformers.LlamaConfig(
    vocab_size=4 * width,
    hidden_size=width,
    intermediate_size=4 * width,
    num_attention_heads=width // 64,
    num_hidden_layers=layers,
    use_cache=False,
)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(config.vocab_size, (4, length))]

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        torch_compile=True,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        max_steps=10,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()

losses = [step["loss"] for step in trainer.state.log_history if "loss" in step]
print(cutlass_backend.report())
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
