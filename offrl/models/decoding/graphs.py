"""A step with fixed shapes as a CUDA graph, so that the host launches one thing in place of hundreds."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from offrl.models.fast_paths import difference, failure_of, outcomes, record

_NAME = "CUDA graphs"


def _restore(state: Sequence[Tensor], saved: Sequence[Tensor]) -> None:
    for tensor, value in zip(state, saved, strict=True):
        tensor.copy_(value)


def _capture(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    aside = torch.cuda.Stream(device)
    aside.wait_stream(torch.cuda.current_stream(device))
    earlier = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")  # a wait within the capture could leave the device unusable
    try:
        with torch.cuda.stream(aside):
            step()
    finally:
        torch.cuda.set_sync_debug_mode(earlier)
        torch.cuda.current_stream(device).wait_stream(aside)
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the stream even if the capture fails to end.
    with torch.cuda.stream(aside), torch.cuda.graph(graph, stream=aside, capture_error_mode="thread_local"):
        step()
    return graph.replay


def graph_of(step: Callable[[], None], state: Sequence[Tensor], case: Hashable) -> Callable[[], None] | None:
    """Captures `step` as a graph, or returns None if its replay differs. `state` is left as it was found."""
    device = state[0].device
    if device.type != "cuda" or outcomes.get((_NAME, case)):
        return None
    before = [tensor.clone() for tensor in state]
    step()  # compiles its kernels, and runs their own comparisons
    expected = [tensor.clone() for tensor in state]
    replay = None
    try:
        _restore(state, before)
        replay = _capture(step, device)
        _restore(state, before)
        replay()
        fault = difference(state, expected, 1e-3)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        fault = failure_of(error)
    _restore(state, before)
    return replay if record(_NAME, case, fault) else None
