"""Captured graphs, with the names and arguments of CUDA's."""

import itertools
import types
from typing import Any

import torch

from torch_pjrt._base import _C
from torch_pjrt._base.patching import assign
from torch_pjrt._device import _streams
from torch_pjrt._device._devices import synchronize

_pools = itertools.count(1)
_make_cuda_graphed_callables = torch.cuda.graphs.make_graphed_callables


def graph_pool_handle() -> tuple[int, int]:
    """A token for `pool`. It has no effect, since a graph holds no temporaries between replays."""
    return 0, next(_pools)


def is_current_stream_capturing() -> bool:
    """Whether this thread's ops are being captured."""
    return _C.is_capturing()


class _NoGraph:
    def __init__(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"captured graphs need torch 2.13, and this is {torch.__version__}"
        )


_Graph: Any = getattr(torch.accelerator, "Graph", _NoGraph)


class TPUGraph(_Graph):
    """Work that is captured once, and then replayed on the same tensors as one launch."""

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: Any = "global", **_: Any
    ) -> None:
        self.capture_error_mode = capture_error_mode
        if pool:
            self.graph_pool = pool
        super().capture_begin()

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Does nothing: a capture follows each generator that it draws from."""


class graph:  # noqa: N801
    """A context that captures this thread's ops into `tpu_graph`, and runs none of them."""

    def __init__(
        self,
        tpu_graph: TPUGraph,
        pool: tuple[int, int] | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        **_: Any,
    ) -> None:
        self._graph, self._options = tpu_graph, (pool, capture_error_mode)
        self._stream = _streams.stream(stream)

    def __enter__(self) -> None:
        synchronize()
        self._stream.__enter__()
        self._graph.capture_begin(*self._options)

    def __exit__(self, *exception: object) -> None:
        self._graph.capture_end()
        self._stream.__exit__(*exception)


class _TorchWithOurGraphs:
    cuda = types.SimpleNamespace(
        CUDAGraph=TPUGraph,
        Stream=_streams.Stream,
        graph=graph,
        stream=_streams.stream,
        synchronize=synchronize,
    )

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def make_graphed_callables(*args: Any, **kwargs: Any) -> Any:
    """`torch.cuda.make_graphed_callables`, on this device's graphs."""
    theirs = _make_cuda_graphed_callables
    ours = {"torch": _TorchWithOurGraphs(), "graph_pool_handle": graph_pool_handle}
    function = types.FunctionType(
        theirs.__code__, theirs.__globals__ | ours, None, theirs.__defaults__
    )
    return function(*args, **kwargs)


def install() -> None:
    """PyTorch makes this check only for CUDA and XPU. A count of steps that the host keeps would
    stay at its captured value."""
    name = "_accelerator_graph_capture_health_check"
    original = getattr(torch.optim.Optimizer, name)

    def check(optimizer: Any) -> None:
        is_capturing = not torch.compiler.is_compiling() and _C.is_capturing()
        if is_capturing and not all(group["capturable"] for group in optimizer.param_groups):
            raise RuntimeError(
                f"a graph cannot capture the step of {type(optimizer).__name__} unless the "
                "optimizer was made with capturable=True"
            )
        original(optimizer)

    assign(torch.optim.Optimizer, name, check)
