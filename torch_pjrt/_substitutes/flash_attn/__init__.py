"""The public functions of flash-attn 2.8, over the device's attention."""
