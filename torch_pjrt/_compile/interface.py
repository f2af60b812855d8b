"""What Dynamo asks of a device."""

from typing import Any

from torch._dynamo.device_interface import DeviceInterface

from torch_pjrt import _device


class TpuInterface(DeviceInterface):
    device = _device.device
    Event = _device.Event
    Stream = _device.Stream

    class Worker:
        set_device = staticmethod(_device.set_device)
        current_device = staticmethod(_device.current_device)
        get_device_properties = staticmethod(_device.get_device_properties)

    current_device = staticmethod(_device.current_device)
    current_stream = staticmethod(_device.current_stream)
    device_count = staticmethod(_device.device_count)
    is_available = staticmethod(_device.is_available)
    is_bf16_supported = staticmethod(_device.is_bf16_supported)
    memory_allocated = staticmethod(_device.memory_allocated)
    set_device = staticmethod(_device.set_device)
    set_stream = staticmethod(_device.set_stream)
    stream = staticmethod(_device.stream)
    synchronize = staticmethod(_device.synchronize)

    @staticmethod
    def get_compute_capability(device: Any = None) -> str:
        return ""
