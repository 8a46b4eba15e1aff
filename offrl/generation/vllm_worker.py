"""What runs inside vLLM's workers, and so every private name of vLLM's that offrl uses. They are those of vLLM 0.32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from offrl.models.checksum import checksum


class WorkerExtension:
    """Mixed into vLLM's worker class."""

    def offrl_load_weights(self: Any, **source: Any) -> None:
        self.reload_weights(**source)
        # A reload leaves the prepared copy of a tied output layer stale.
        if head := getattr(self.get_model(), "lm_head", None):
            head.quant_method.process_weights_after_loading(head)

    def offrl_pool_tokens(self: Any, tokens: list[int]) -> None:
        """Moves the probability of all `tokens` to the first, and leaves that of every other token as it is.

        A request may bias at most 1,024 tokens. After this, a bias on one bans any number.
        """
        model = self.get_model()
        compute_logits = model.compute_logits
        ids = torch.tensor(tokens, device=next(model.parameters()).device)

        def pooled(*arguments: Any, **options: Any) -> Tensor | None:
            logits: Tensor | None = compute_logits(*arguments, **options)
            if logits is not None:  # only the first of several tensor-parallel workers may have them
                total = logits.index_select(1, ids).logsumexp(1)
                logits.index_fill_(1, ids, -torch.inf)
                logits[:, tokens[0]] = total
            return logits

        model.compute_logits = pooled

    @torch.inference_mode()
    def offrl_checksum(self: Any) -> int:
        return checksum(_held_weights(self.get_model()))


def _held_weights(model: Any) -> Iterator[Tensor]:
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if parameter.numel():
                yield parameter
            elif hasattr(module, "cpu_linear"):  # on a CPU, a linear layer keeps its weight inside a kernel
                identity = torch.eye(module.input_size_per_partition, dtype=module.params_dtype)
                yield module.quant_method.apply(module, identity)
