import pytest
import torch
from torchao.quantization import Int4WeightOnlyConfig, quantize_

from tests.support import DEVICE, assert_close, counting, live_bytes, sample


@pytest.mark.parametrize("layout", ["plain", "tile_packed_to_4d"])
def test_torchaos_layers(layout):
    # Each group spans the 16 levels exactly, so that quantising loses nothing.
    weight = (sample(64, 1024) * 4).round().clamp(-8, 7) / 64
    weight[:, ::32], weight[:, 1::32] = -8 / 64, 7 / 64
    x, before = sample(3, 1024).bfloat16(), live_bytes()
    layer = torch.nn.Linear(1024, 64, bias=False, dtype=torch.bfloat16, device=DEVICE)
    layer.weight.data.copy_(weight)
    config = Int4WeightOnlyConfig(32, set_inductor_config=False, int4_packing_format=layout)
    with counting() as moved:
        quantize_(layer, config)
        for function in (layer, torch.compile(layer, fullgraph=True)):
            assert_close(function(x.to(DEVICE)), (x.float() @ weight.T).bfloat16(), 1e-2, 1e-2)
    assert moved["fallbacks"] == 0 and live_bytes() - before < 0.33 * 2 * weight.numel()


def test_packed_weights_have_cudas_layout():
    pairs = (torch.arange(8 * 32) * 7 % 256).to(torch.uint8).view(8, 32)
    packed = torch._convert_weight_to_int4pack(pairs.to(DEVICE), 4).cpu()
    assert packed.shape == (1, 1, 32, 2)
    # Thread 13 of a warp has row 3, and from the second pair of tiles the bytes 17, 21, 25 and 29.
    own = pairs[3, 17::4].tolist()
    nibbles = [byte >> 4 for byte in own] + [byte & 15 for byte in own]
    assert packed[0, 0, 13, 1].item() % 2**32 == sum(n << 4 * i for i, n in enumerate(nibbles))
