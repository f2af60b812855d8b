"""TRL's SFT with QLoRA and packing, as it is written for a GPU. It prints JSON."""

import json
import random
import sys

import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from trl import SFTConfig, SFTTrainer

folder, attention, uses_liger, steps = sys.argv[1], sys.argv[2], sys.argv[3] == "1", sys.argv[4]
random.seed(0)
rows = [[3 + (n + i) % 60 for i in range(random.randint(5, 40))] for n in range(600)]
words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "0"))
tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
quantization = hf.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
)
model = hf.AutoModelForCausalLM.from_pretrained(
    folder, dtype=torch.bfloat16, attn_implementation=attention, quantization_config=quantization
)
programs = []


class Counter(hf.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        programs.append(len(torch.tpu.programs()))


torch.manual_seed(0)
trainer = SFTTrainer(
    model,
    SFTConfig(
        f"{folder}/out",
        packing=True,
        max_length=64,
        use_liger_kernel=uses_liger,
        optim="paged_adamw_8bit",
        per_device_train_batch_size=4,
        learning_rate=3e-3,
        max_steps=int(steps),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    ),
    train_dataset=Dataset.from_dict({"input_ids": rows}),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=32, target_modules="all-linear"),
    callbacks=[Counter()],
)
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print("RESULT", json.dumps([losses, programs, torch.tpu.fallbacks()]))
