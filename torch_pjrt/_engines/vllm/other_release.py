"""What vLLM imports in place of the platform, if it is not the release that the plugin supports."""

import importlib.metadata

from torch_pjrt._engines.vllm import RELEASE

raise RuntimeError(
    f"torch-pjrt supports vLLM {RELEASE}, but {importlib.metadata.version('vllm')} is installed. "
    "Run scripts/install-engine vllm, or set VLLM_PLUGINS= to use vLLM without the plugin."
)
