"""What runs inside vLLM's workers, and so every private name of vLLM's that offrl uses. They are those of vLLM 0.32."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offrl.models.checksum import checksum
from offrl.models.mapped import stored_weights


class WorkerExtension:
    """Mixed into vLLM's worker class."""

    def offrl_load_weights(self: Any, weights: str | Mapping[str, Tensor], vocabulary: int, rows: int) -> None:
        """Loads a folder or tensors. A `vocabulary` smaller than the engine's is padded to its `rows`."""
        tensors = stored_weights(Path(weights)) if isinstance(weights, str) else weights
        self.reload_weights(weights_iterator=_padded(tensors, vocabulary, rows))
        # A reload leaves the prepared copy of a tied output layer stale.
        if head := getattr(self.get_model(), "lm_head", None):
            head.quant_method.process_weights_after_loading(head)
        # On a CPU, it also leaves a mixture's experts out of the layout that their kernel reads.
        for module in self.get_model().modules():
            kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
            if kernel and hasattr(module, "w13_weight") and module.w13_weight.is_cpu:
                kernel.fused_experts.process_weights_after_loading(module)

    def offrl_set_vocabulary(self: Any, size: int, banned: list[int]) -> None:
        """Takes out the tokens from `size` on, and moves the probability of all `banned` ones to the first of them.

        A request may bias at most 1,024 tokens. After this, a bias on one bans any number.
        """
        model = self.get_model()
        ids = torch.tensor(banned, dtype=torch.long, device=next(model.parameters()).device)

        def compute_logits(*arguments: Any, **options: Any) -> Tensor | None:
            logits: Tensor | None = type(model).compute_logits(model, *arguments, **options)
            if logits is None:  # only the first of several tensor-parallel workers may have them
                return None
            logits[:, size:] = -torch.inf
            if banned:
                total = logits.index_select(1, ids).logsumexp(1)
                logits.index_fill_(1, ids, -torch.inf)
                logits[:, banned[0]] = total
            return logits

        model.compute_logits = compute_logits

    @torch.inference_mode()
    def offrl_checksum(self: Any) -> int:
        return checksum(_held_weights(self.get_model()))


def _held_weights(model: Any) -> Iterator[Tensor]:
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.numel():
                yield parameter
            elif hasattr(module, "cpu_linear"):  # on a CPU, a linear layer keeps its weight inside a kernel
                identity = torch.eye(
                    getattr(module, "input_size_per_partition", module.input_size), dtype=module.params_dtype
                )
                yield module.quant_method.apply(module, identity)


def _padded(tensors: Mapping[str, Tensor], vocabulary: int, rows: int) -> Iterator[tuple[str, Tensor]]:
    for name, value in tensors.items():
        is_short = vocabulary < rows and value.shape[:1] == (vocabulary,)
        yield name, torch.cat([value, value.new_zeros(rows - vocabulary, *value.shape[1:])]) if is_short else value
