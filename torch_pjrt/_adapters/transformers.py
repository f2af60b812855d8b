"""transformers knows "tpu", but leaves it out of checkpoints, pipelines and offloading."""

import functools
import inspect
import io
import re
from pathlib import Path
from typing import Any

import torch

from torch_pjrt import _cuda, _device
from torch_pjrt._adapters._names import around_all_aliases
from torch_pjrt._base import environment
from torch_pjrt._base.patching import around, assign, assign_item
from torch_pjrt._cuda import substitutions
from torch_pjrt._substitutes import transformers_attention
from torch_pjrt._substitutes.flash_attn import interface, padding

VERSIONS = ">=5.27,<5.28"


def _random_state_file(trainer: Any, folder: str | None) -> Path | None:
    arguments = trainer.args
    if folder is None or arguments.device.type != "tpu":
        return None
    rank = f"_{arguments.process_index}" if arguments.world_size > 1 else ""
    file = Path(folder, f"rng_state{rank}.pth")
    return file if file.is_file() else None


def _checkpoint_random_state(module: Any) -> None:
    def read(file: Path) -> dict[str, Any]:
        with module.safe_globals():  # From a copy: a mapped file could not be written again.
            return torch.load(io.BytesIO(file.read_bytes()), weights_only=True, mmap=False)

    @around(module.Trainer, "_save_rng_state")
    def _(original: Any, trainer: Any, output_dir: str) -> None:
        original(trainer, output_dir)
        if file := _random_state_file(trainer, output_dir):
            torch.save({**read(file), "tpu": _device.get_rng_state_all()}, file)

    @around(module.Trainer, "_load_rng_state")
    def _(original: Any, trainer: Any, checkpoint: str | None) -> None:
        original(trainer, checkpoint)
        if file := _random_state_file(trainer, checkpoint):
            _device.set_rng_state_all(read(file).get("tpu", [])[: _device.device_count()])


def _honour_cpu_variables(training_args: Any) -> None:
    """`accelerate launch --cpu` asks by a variable, which the choice of a device overlooks."""

    @around(training_args, "is_torch_tpu_available")
    def _(original: Any, *args: Any, **kwargs: Any) -> bool:
        named = environment.text("ACCELERATE_TORCH_DEVICE").startswith("cpu")
        asked = training_args.strtobool(environment.text("ACCELERATE_USE_CPU", "false"))
        return not (named or asked) and original(*args, **kwargs)


def _place_pipelines(module: Any) -> None:
    signature = inspect.signature(module.Pipeline.__init__)

    @around(module.Pipeline, "__init__")
    def _(original: Any, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(pipeline, *args, **kwargs)
        model, device = bound.arguments["model"], bound.arguments.get("device")
        places = getattr(model, "hf_device_map", None)
        if device is None and places is None:
            is_placed = model.device.type == "tpu"
            device = model.device if is_placed else _device.current_device()
        if isinstance(device, int) and device >= 0:
            device = torch.device("tpu", device)
        bound.arguments["device"] = device
        original(*bound.args, **bound.kwargs)
        if places and isinstance(first := next(iter(places.values())), int):
            pipeline.device = torch.device("tpu", first)


def _allow_flex_attention(import_utils: Any) -> None:
    """It is refused wherever the device exists, even for a model on the CPU."""

    @around_all_aliases(import_utils, "is_torch_flex_attn_available")
    def _(_original: Any) -> bool:
        return True


def _notice_captures(import_utils: Any) -> None:
    """While this is true, models make their masks without reading them."""
    original = import_utils.is_cuda_stream_capturing

    # Not by `around`: Dynamo traces this, and counts recompiles for each code object.
    def is_capturing() -> bool:
        is_ours = not torch.compiler.is_compiling() and _device.is_current_stream_capturing()
        return is_ours or bool(original())

    assign(import_utils, "is_cuda_stream_capturing", is_capturing)


def _patch_import_utils(import_utils: Any) -> None:
    _allow_flex_attention(import_utils)
    _notice_captures(import_utils)
    if _cuda.is_translating():
        around_all_aliases(import_utils, "is_torch_tf32_available")(lambda _: True)


_FLASH = "flash_attention_2"


def _supply_flash_functions(flash_utils: Any) -> None:
    """For what does not go through the interface. It would fetch a kernel from the hub."""
    if _cuda.is_translating():
        functions = interface.flash_attn_func, interface.flash_attn_varlen_func
        helpers = interface.flash_attn_with_kvcache, padding.pad_input, padding.unpad_input
        around(flash_utils, "_lazy_imports")(lambda *_, **__: (*functions, *helpers))


def _supply_flash_attention(modeling_utils: Any) -> None:
    if not _cuda.is_translating():
        return
    functions = modeling_utils.AttentionInterface._global_mapping
    ours = functools.partial(transformers_attention.attention, functions[_FLASH])
    assign_item(functions, _FLASH, ours)

    @around(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation")
    def _(original: Any, model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        asked = attn_implementation
        is_flash = re.search(r"flash_attention_\d|kernels-community/.*flash-attn", asked or "")
        if not is_flash or not model._supports_flash_attn:
            return original(model, asked, *args, **kwargs)
        # A model that lists its kernels needs what FlashAttention 2 lacks, such as sinks.
        fits = _FLASH in (getattr(model, "_compatible_flash_implementations", None) or [_FLASH])
        given = _FLASH if fits else original(model, None, *args, **kwargs)
        substitutions.note(f"transformers' {asked}", "the device's attention" if fits else given)
        return given


def _offload_without_cuda_streams(cache_utils: Any) -> None:
    original = cache_utils.Cache.update

    # Not by `around`: Dynamo traces this, and counts recompiles for each code object.
    @functools.wraps(original)
    def update(
        self: Any, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.offloading or key_states.device.type != "tpu":
            return original(self, key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx < len(self.layers):
            self.layers[layer_idx].prefetch()  # Streams do not overlap, so no earlier than needed.
        self.offloading = False
        try:
            states = original(self, key_states, value_states, layer_idx, *args, **kwargs)
        finally:
            self.offloading = True
        self.offload(layer_idx, self.only_non_sliding)
        return states

    assign(cache_utils.Cache, "update", update)


PATCHES = {
    "transformers.utils.import_utils": _patch_import_utils,
    "transformers.cache_utils": _offload_without_cuda_streams,
    "transformers.modeling_flash_attention_utils": _supply_flash_functions,
    "transformers.modeling_utils": _supply_flash_attention,
    "transformers.pipelines.base": _place_pipelines,
    "transformers.trainer": _checkpoint_random_state,
    "transformers.training_args": _honour_cpu_variables,
}
