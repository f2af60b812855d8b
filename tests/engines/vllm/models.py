"""Tiny models in folders, and transformers' results for them on the CPU."""

import functools
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"
END, VOCABULARY, LONGEST = 256, 320, 256

_SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=LONGEST,
    initializer_range=0.15,
    bos_token_id=END,
    eos_token_id=END,
    pad_token_id=END,
)
_GROUPED = dict(num_key_value_heads=2, head_dim=16)
_WINDOWED = dict(sliding_window=24, layer_types=["sliding_attention", "full_attention"], **_GROUPED)
_EXPERTS = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
OPTIONS = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "gemma3_text": dict(tie_word_embeddings=False, **_WINDOWED),
    "mixtral": dict(num_local_experts=4, **_GROUPED),
    "gemma2": dict(attn_logit_softcapping=2.0, query_pre_attn_scalar=16, **_WINDOWED),
    "qwen2_moe": dict(shared_expert_intermediate_size=32, num_key_value_heads=2, **_EXPERTS),
    "gpt2": {},
    "bloom": {},
}


def _tokenizer():
    """One token for each byte, and then words that fill the vocabulary."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens([f"<w{i}>" for i in range(END + 1, VOCABULARY)])
    return tokenizer


def save(folder, kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | OPTIONS.get(kind, {}) | options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def on_cpu(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def greedy(model, prompt, count, **options):
    """That many tokens, whether or not one ends the text."""
    ids = torch.tensor([prompt])
    made = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
        **options,
    )
    return made[0, len(prompt) :].tolist()


def prompts(count, longest=60, shared=0, seed=0):
    """Of random lengths, after a prefix that they share."""
    draw = random.Random(seed)
    prefix = draw.choices(range(END), k=shared)
    return [prefix + draw.choices(range(END), k=draw.randint(1, longest)) for _ in range(count)]
