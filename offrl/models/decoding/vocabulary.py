"""From a step's logits to its tokens: the likeliest, the likeliest few, or a sample."""

import torch
from torch import Tensor

from offrl.models.fast_paths import VOCABULARY_STEP, has_kernels, noise, padded_vocabulary, proven


class Vocabulary:
    """Chooses among the tokens that a reply may hold. Its methods may overwrite the logits."""

    def __init__(self, size: int, banned: Tensor) -> None:
        self.size = size
        self.banned = banned

    def _allowed(self, logits: Tensor) -> Tensor:
        return logits[:, : self.size].float().index_fill_(1, self.banned, -torch.inf)

    def logprobs(self, logits: Tensor) -> Tensor:
        """Normalises over the whole vocabulary, as transformers' search does, and then masks the banned tokens."""
        return self._allowed(logits[:, : self.size].log_softmax(1, dtype=torch.float32))

    def likeliest(self, logits: Tensor) -> Tensor:
        return self._allowed(logits).argmax(1, keepdim=True)

    def best(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The likeliest tokens' log-probabilities and ids, as [rows, count]."""
        logprobs, tokens = self.logprobs(logits).topk(min(count, self.size))
        return logprobs, tokens

    def draw(self, logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
        """Samples a token for each of `uniforms` [rows, 1], which lie in (0, 1]. Rows are independent."""
        allowed = self._allowed(logits)
        return _inverse(allowed if temperature == 1 else allowed.div_(temperature), uniforms)


def _inverse(logits: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = logits.softmax(1).cumsum_(1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:])


class FusedVocabulary(Vocabulary):
    """Makes the same choices from one pass that summarises each block of logits, and rereads only a few."""

    def __init__(self, size: int, banned: Tensor) -> None:
        super().__init__(size, banned)
        self._usable = padded_vocabulary(banned.new_ones(size, dtype=torch.int8).index_fill_(0, banned, 0))

    def _summary(self, logits: Tensor, scale: float, counts_banned: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The logits as [rows, blocks, tokens], each block's peak, and its log-sum-exp."""
        from offrl.models.kernels.logits import summarise

        logits = padded_vocabulary(logits, 1).contiguous()
        peaks, masses = summarise(logits, self._usable, self.size, scale, counts_banned)
        return logits.unflatten(1, (-1, VOCABULARY_STEP)), peaks, masses

    def _within(self, logits: Tensor, blocks: Tensor) -> Tensor:
        usable = self._usable.view(-1, VOCABULARY_STEP)[blocks].bool()
        return logits.take_along_dim(blocks[:, :, None], 1).float().where(usable, -torch.inf).flatten(1)

    def likeliest(self, logits: Tensor) -> Tensor:
        return self.best(logits, 1)[1]

    def best(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Searches the `count` blocks with the highest peaks, which must hold the best tokens."""
        logits, peaks, masses = self._summary(logits, 1.0, counts_banned=True)
        blocks = peaks.topk(min(count, peaks.shape[1])).indices
        values, places = self._within(logits, blocks).topk(min(count, self.size))
        tokens = blocks.gather(1, places // VOCABULARY_STEP) * VOCABULARY_STEP + places % VOCABULARY_STEP
        return values - masses.logsumexp(1, keepdim=True), tokens.clamp(max=self.size - 1)

    def draw(self, logits: Tensor, uniforms: Tensor, temperature: float) -> Tensor:
        """Samples a block, and then a token in it by what is left of the same random number."""
        logits, _, masses = self._summary(logits, 1 / temperature, counts_banned=False)
        shares = masses.softmax(1)
        edges = shares.cumsum(1)
        uniforms = uniforms * edges[:, -1:]
        block = torch.searchsorted(edges, uniforms)
        left = (1 - (edges.gather(1, block) - uniforms) / shares.gather(1, block)).clamp(1e-7, 1)
        return block * VOCABULARY_STEP + _inverse(self._within(logits, block) / temperature, left)


def vocabulary_for(size: int, banned: Tensor, like: Tensor) -> Vocabulary:
    """The fused vocabulary where it works, or else the plain one. `like` has the device and the type of the logits."""
    plain = Vocabulary(size, banned)
    if not has_kernels(like.device):
        return plain
    fused = FusedVocabulary(size, banned)

    def compare() -> tuple[list[Tensor], list[Tensor]]:
        logits = 10 * noise(like, 3, size)
        uniforms = torch.tensor([[0.1], [0.5], [0.9]], device=like.device)
        found, expected = (
            [each.best(logits.clone(), 4)[0], each.draw(logits.clone(), uniforms, 0.7)] for each in (fused, plain)
        )
        return found, expected

    return fused if proven("choosing tokens", size, like, compare) else plain
