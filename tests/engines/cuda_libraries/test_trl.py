import json
from pathlib import Path

import pytest

from tests.engines.cuda_libraries.test_bitsandbytes import tiny_llama


@pytest.mark.slow
def test_sft_with_flash_attention_packing_qlora_and_liger(shell):
    tiny_llama(shell.folder)

    def run(attention, uses_liger):
        script = Path(__file__).with_name("sft.py")
        output = shell("run", script, shell.folder, attention, uses_liger, 24)
        return json.loads(output.partition("RESULT ")[2].splitlines()[0])

    (losses, programs, fallbacks), (plain, _, _) = run("flash_attention_2", 1), run("sdpa", 0)
    assert losses == pytest.approx(plain, rel=0.01) and losses[-1] < 0.9 * losses[0]
    assert programs[-1] == programs[15] and fallbacks == {}
