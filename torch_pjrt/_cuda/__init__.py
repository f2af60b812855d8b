"""Makes a script that was written for CUDA use the "tpu" device."""


def translate() -> None:
    from torch_pjrt._cuda import devices, functions, subsystems, untranslatable

    for part in (devices, functions, subsystems, untranslatable):
        part.install()
