"""Calls of torchvision's ops, and the values that its CPU kernels give for them.

Its wheel needs a CUDA build of torch, so the values are kept in a file. To write it again, run this
one in an environment that has torchvision and safetensors.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file

VALUES = Path(__file__).with_name("detection_values.safetensors")

_ROI = "float spatial_scale, SymInt pooled_height, SymInt pooled_width"
_SAMPLING = "int sampling_ratio, bool aligned) -> Tensor"
_DEFORM = (
    "Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, "
    "SymInt groups, SymInt offset_groups, bool use_mask"
)
SCHEMAS = [
    "nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
    f"roi_align(Tensor input, Tensor rois, {_ROI}, {_SAMPLING}",
    f"_roi_align_backward(Tensor grad, Tensor rois, {_ROI}, SymInt batch_size, SymInt channels, "
    f"SymInt height, SymInt width, {_SAMPLING}",
    f"deform_conv2d({_DEFORM}) -> Tensor",
    f"_deform_conv2d_backward(Tensor grad, {_DEFORM}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
]


def spread(*shape, step=0.618):
    """Values in [0, 1) that no release of PyTorch's generator can change."""
    places = torch.arange(1, torch.Size(shape).numel() + 1, dtype=torch.float64)
    return (places**1.5 * step % 1).float().view(shape)


def nms(put, threshold, count=200):
    corners = spread(count, 2) * 40
    boxes = torch.cat([corners, corners + spread(count, 2, step=0.3) * 20], 1)
    scores = (spread(count, step=0.77) * 50).floor()  # With ties.
    return [torch.ops.torchvision.nms(put(boxes), put(scores), threshold)]


def roi_align(put, ratio, aligned):
    image = put(spread(2, 3, 9, 11))
    # Inside, partly outside, wholly outside, tiny, and reversed.
    boxes = [[0, 1, 2, 17, 15], [1, -6, -5, 30, 9], [1, 40, 40, 50, 50], [0, 4, 4, 4.2, 4.1]]
    rois = put(torch.tensor([*boxes, [1, 12, 12, 6, 6]]))
    ops = torch.ops.torchvision
    out = ops.roi_align(image, rois, 0.5, 3, 2, ratio, aligned)
    grad = put(spread(*out.shape, step=0.4))
    return [out, ops._roi_align_backward(grad, rois, 0.5, 3, 2, *image.shape, ratio, aligned)]


def deform_conv2d(put, groups, offset_groups, use_mask):
    taps, size = offset_groups * 6, (4, 4)
    offset = spread(2, 2 * taps, *size, step=0.21) * 5 - 2.5
    offset[0] = offset[0].round()  # A new layer's offsets are whole.
    mask = spread(2, taps, *size, step=0.9) if use_mask else torch.zeros(2, 1)
    tensors = spread(2, 6, 7, 6), spread(4, 6 // groups, 3, 2, step=0.3), offset, mask, spread(4)
    arguments = *map(put, tensors), 2, 1, 1, 0, 1, 2, groups, offset_groups, use_mask
    out = torch.ops.torchvision.deform_conv2d(*arguments)
    grad = put(spread(*out.shape, step=0.4))
    return [out, *torch.ops.torchvision._deform_conv2d_backward(grad, *arguments)]


CASES = {
    f"{function.__name__}{options}": (function, options)
    for function, each in (
        (nms, [(0.0,), (0.3,), (0.7,), (0.5, 1), (0.5, 0)]),
        (roi_align, [(2, False), (2, True), (-1, False), (0, True)]),
        (deform_conv2d, [(1, 1, False), (2, 3, True)]),
    )
    for options in each
}

if __name__ == "__main__":
    import torchvision

    values = {
        f"{name}.{number}": result.contiguous()
        for name, (function, options) in CASES.items()
        for number, result in enumerate(function(lambda x: x, *options))
    }
    save_file(values, VALUES, {"source": f"torchvision {torchvision.__version__}'s CPU kernels"})
