"""Streams and events. A device runs all its streams' work in the order of recording."""

from typing import Any

import torch
from torch.types import Device

from torch_pjrt._device._devices import current_device, index_of, set_device


class Stream(torch.Stream):
    """A `torch.Stream` on this device."""

    def __new__(cls, device: Device = None, priority: int = 0, **ids: int) -> "Stream":
        where: dict[str, Any] = ids or {"device": f"tpu:{index_of(device)}", "priority": priority}
        return super().__new__(cls, **where)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(torch.Event, metaclass=_EventType):
    """A `torch.Event` on this device."""

    def __new__(
        cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> Any:
        # A plain one, because PyTorch's own methods refuse a subclass as an argument.
        return torch.Event(
            "tpu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess
        )


def _stream_with_id(stream_id: int, device: Device) -> Stream:
    kind = int(torch._C._autograd.DeviceType.PrivateUse1.value)
    return Stream(stream_id=stream_id, device_index=index_of(device), device_type=kind)


def current_stream(device: Device = None) -> Stream:
    """This thread's stream on a device."""
    return _stream_with_id(torch.accelerator.current_stream(index_of(device)).stream_id, device)


def default_stream(device: Device = None) -> Stream:
    """The stream that each thread starts on."""
    return _stream_with_id(0, device)


def set_stream(stream: torch.Stream | None) -> None:
    """Chooses this thread's stream, and with it the device."""
    if stream is not None:
        torch.accelerator.set_stream(stream)


class StreamContext:
    """A context in which `stream` is the current one. None does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._outer: list[tuple[Stream, int]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._outer.append((current_stream(self.stream.device), current_device()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        if self.stream is not None:
            outer_stream, outer_device = self._outer.pop()
            set_stream(outer_stream)
            set_device(outer_device)


def stream(stream: torch.Stream | None) -> StreamContext:
    """A context in which `stream` is the current one."""
    return StreamContext(stream)
