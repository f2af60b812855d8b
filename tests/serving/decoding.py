"""Judges decoding in low precision, where two devices may break a near tie differently."""

import torch

from tests.support import DEVICE


def decode(model, prompts, tokens, **options):
    """Greedy sequences, and the logits from which each new token was chosen."""
    output = model.generate(
        **{name: value.to(model.device) for name, value in prompts.items()},
        do_sample=False,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    assert output.sequences.device.type == DEVICE
    return output.sequences.cpu(), torch.stack(output.logits, 1).cpu()


@torch.no_grad()
def score_rows_alone(model, prompts, sequences):
    """A CPU model's logits for the same new tokens, with no batch, padding or cache."""
    width = prompts["input_ids"].shape[1]
    padding = (prompts["attention_mask"] == 0).sum(1).tolist()
    rows = zip(sequences, padding, strict=True)
    return torch.stack(
        [model(row[None, pad:-1]).logits[0, width - pad - 1 :].float() for row, pad in rows]
    )


def assert_rounds_no_worse(actual, on_cpu, exact):
    """The device is as near to the `exact` logits as the CPU is in the same precision."""
    error, cpu_error = (actual - exact).norm(), (on_cpu - exact).norm()
    assert 0 < cpu_error < 0.2 * exact.norm()
    assert error <= 1.5 * cpu_error
