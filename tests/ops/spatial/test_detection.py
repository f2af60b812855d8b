import functools
import importlib.util

import pytest
import torch
from safetensors.torch import load_file

from tests.ops.spatial.detection_cases import CASES, SCHEMAS, VALUES
from tests.support import DEVICE, assert_close, counting, sync
from torch_pjrt._base import _C


@functools.cache
def define_ops():
    if importlib.util.find_spec("torchvision"):
        return importlib.import_module("torchvision")
    library = torch.library.Library("torchvision", "FRAGMENT")
    for schema in SCHEMAS:
        library.define(schema)
    _C.register_lowerings_in("torchvision")
    return library


def check_case(name, dtype):
    define_ops()
    (function, options), expected = CASES[name], load_file(VALUES)
    with counting() as moved:
        results = function(lambda x: x.to(DEVICE, dtype), *options)
    assert moved["fallbacks"] == 0
    for number, result in enumerate(results):
        wanted = expected[f"{name}.{number}"]
        assert_close(result, wanted.to(dtype) if wanted.is_floating_point() else wanted)


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_torchvisions(name):
    check_case(name, torch.float32)


@pytest.mark.parametrize(
    ("roi", "error", "message"),
    [([2, 0, 0, 1, 1], IndexError, "index 2"), ([0, 0, 0, 1e9, 1], RuntimeError, "4096 samples")],
)
def test_a_bad_region_raises(roi, error, message):
    define_ops()
    image, rois = torch.ones(2, 1, 4, 4, device=DEVICE), torch.tensor([roi]).float().to(DEVICE)
    with pytest.raises(error, match=message):
        torch.ops.torchvision.roi_align(image, rois, 1.0, 2, 2, -1, False).cpu()
    sync()
