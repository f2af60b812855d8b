"""Fine-tunes a decoder with Trainer and LoRA. Trainer finds the device by itself.

For several devices, start it with `torchrun --nproc-per-node N`.
"""

import argparse
from pathlib import Path

from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("lighthouse.txt"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=32, help="tokens in each example")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--output", default="build/lora", help="where the adapter is saved")
    options = parser.parse_args()

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = tokenizer(options.text.read_text(), return_tensors="pt").input_ids[0]
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to the text's {len(tokens)} tokens")
    examples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, 1)]

    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_alpha=16)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(options.model), lora)
    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=4,
        dataloader_drop_last=True,
        learning_rate=options.learning_rate,
        bf16=options.bf16,
        logging_steps=max(options.steps // 4, 1),
        save_strategy="no",
    )
    trainer = Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    trainer.save_model()
    if not trainer.is_world_process_zero():
        return
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"On {arguments.device}, the loss went from {losses[0]:.2f} to {losses[-1]:.2f}.")

    base = AutoModelForCausalLM.from_pretrained(options.model, device_map=arguments.device)
    tuned = PeftModel.from_pretrained(base, options.output).merge_and_unload()
    prompt = tokens[None, : options.length // 2].to(arguments.device)
    print(tokenizer.decode(tuned.generate(prompt, max_new_tokens=options.length // 2)[0]))


if __name__ == "__main__":
    main()
