"""`torch.tpu` and `torch.accelerator`: devices, streams, events, generators and autocast."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_close, counting, run_for_json, sample
from torch_pjrt._base import _C
from torch_pjrt._platform import discovery


def test_the_accelerator_is_this_device():
    assert torch.accelerator.is_available()
    assert torch.accelerator.current_accelerator().type == DEVICE
    assert torch.accelerator.device_count() == torch.tpu.device_count() == 1
    assert torch.ones(1).tpu().is_tpu
    assert ("CPU plugin" in torch.tpu.get_device_name()) == (not discovery.is_accelerator())
    assert torch.tpu.get_device_properties("tpu:0").total_memory > 0


def test_public_names_are_those_of_torch_cuda():
    assert {n for n in torch.tpu.__all__ if not hasattr(torch.cuda, n)} == {
        "ExpertRouting",
        "TPUGraph",
        "counters",
        "fallbacks",
        "programs",
        "get_amp_supported_dtype",
        "get_memory_info",
        "paged_attention",
    }


def test_no_op_has_two_lowerings():
    assert _C.repeated_rows() == []


def test_a_device_that_does_not_exist_is_refused():
    with pytest.raises(RuntimeError, match="no device tpu:3; the device count is 1"):
        torch.ones(1, device="tpu:3")
    with pytest.raises(ValueError, match="Expected a tpu device"):
        torch.tpu.synchronize("cpu")


def test_several_devices_keep_their_own_tensors():
    code = """
        import json, torch

        x = torch.arange(3.0, device="tpu:1", requires_grad=True)
        with torch.tpu.device(1):
            ones = torch.ones(3, device="tpu")
        ((x + ones).to("tpu:0") ** 2).sum().backward()
        print(json.dumps([str(ones.device), str(x.grad.device), x.grad.tolist()]))
    """
    found = run_for_json(code, env={"TORCH_PJRT_DEVICE_COUNT": 2})
    assert found == ["tpu:1", "tpu:1", [2, 4, 6]]


def test_streams_and_untimed_events_order_work_without_cutting_it():
    side = torch.tpu.Stream()
    with counting() as moved:
        x = torch.ones(4, device=DEVICE)
        side.wait_stream(torch.tpu.current_stream())
        with torch.tpu.stream(side):
            assert torch.accelerator.current_stream().stream_id == side.stream_id
            y = x * 3
            y.record_stream(side)
            done = side.record_event()
        assert torch.tpu.current_stream() == torch.tpu.default_stream() != side
        done.wait()
        z = y + 1
    assert moved["launches"] == 1
    done.synchronize()
    assert done.query()
    assert side.query()
    assert z.tolist() == [4] * 4


def test_timed_events_enclose_the_work_between_them():
    start, end = torch.tpu.Event(enable_timing=True), torch.tpu.Event(enable_timing=True)
    start.record()
    launches = torch.tpu.counters()["launches"]
    x = torch.ones(4, device=DEVICE) + 1
    end.record()
    end.synchronize()
    assert torch.tpu.counters()["launches"] == launches + 1
    assert start.elapsed_time(end) == -end.elapsed_time(start) != 0
    assert x.tolist() == [2] * 4


def test_draws_do_not_depend_on_cuts():
    def draws(between):
        torch.manual_seed(3)
        made = [(torch.randn(5, device=DEVICE), between())[0] for _ in range(3)]
        return [x.tolist() for x in made]

    assert draws(lambda: None) == draws(torch.tpu.synchronize)


def test_generator_state_is_checked_and_cloned():
    generator = torch.Generator(DEVICE).manual_seed(4)
    torch.rand(3, device=DEVICE, generator=generator)
    twin = generator.clone_state()
    first, second = (torch.rand(3, device=DEVICE, generator=g) for g in (generator, twin))
    assert torch.equal(first, second)
    with pytest.raises(RuntimeError, match="has 16 bytes, got 5056"):
        generator.set_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="'tpu' device type for generator"):
        torch.rand(3, device=DEVICE, generator=torch.Generator())


def test_autocast_defaults_to_bfloat16_with_the_policy_of_cuda():
    x = sample(4, 4).to(DEVICE)
    with torch.autocast(DEVICE):
        product = F.linear(x, x)
        dtypes = [
            product.dtype,
            product.softmax(0).dtype,
            product.sum().dtype,
            product.relu().dtype,
        ]
        assert F.linear(sample(2, 2), sample(2, 2)).dtype == torch.float32
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32, torch.bfloat16]
    assert_close(product.float(), F.linear(x, x), rtol=3e-2, atol=3e-2)


def test_threads_share_the_device():
    def count(start):
        total = torch.full((3,), float(start), device=DEVICE)
        for _ in range(4):
            total.add_(1).cpu()
        return total.tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [[start + 4] * 3 for start in range(8)]
