"""Works out the memory that a job needs, from its models' configs. See docs/guides/rehearsal.md."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from transformers import AutoModel
from transformers.pytorch_utils import Conv1D

from offrl.core.config import training as config
from offrl.core.config.labels import BASE, VALUE
from offrl.models import memory
from offrl.models.decoding.interface import SamplingParams
from offrl.models.metadata import CRITIC, LOG_PROBABILITY
from offrl.models.stock_layers import parameter_count, skeleton
from offrl.pipeline.job import Job, Regeneration
from offrl.pipeline.resources import ClusterResources, ResourcePlan, Role, plan_resources
from offrl.training.methods.method import sampling_of
from offrl.training.methods.ppo import Ppo
from offrl.training.methods.registry import spec_of

GB = 10**9
_CUDA_CONTEXT = 1 * GB
_PROCESS = 2 * GB
"""Host memory for Python, torch and the shards in hand."""
_SMALLEST_PACK = 512


class ModelShape:
    """The sizes of a causal language model."""

    def __init__(self, model_config: Any) -> None:
        self._model = skeleton(model_config)
        self.config = model_config.get_text_config()
        self.weights = sum(parameter.numel() for parameter in self._model.parameters())
        self.output_layer = self.config.vocab_size * self.config.hidden_size

    @cached_property
    def _linear_widths(self) -> int:
        layers = (module for module in self._model.base_model.modules() if isinstance(module, nn.Linear | Conv1D))
        return sum(sum(layer.weight.shape) for layer in layers)

    def trained(self, settings: config.Training) -> int:
        if settings.lora:
            return settings.lora.rank * self._linear_widths
        if settings.top_layers:
            share = min(1, settings.top_layers / self.config.num_hidden_layers)
            return int(share * (self.weights - self.output_layer))
        return self.weights

    def heads(self, settings: config.Training) -> int:
        value_head = 2 * self.config.hidden_size**2
        if spec_of(settings).scorer == CRITIC:
            return 3 * value_head + 4 * self.output_layer
        return value_head if isinstance(settings, Ppo) else 0


@dataclass(frozen=True)
class GpuUse:
    """The bytes that each role takes of one GPU during one kind of stage."""

    stage: str
    roles: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.roles.values())


@dataclass(frozen=True)
class MemoryPlan:
    """The bytes that one job needs on one kind of GPU and node."""

    job: Job | Regeneration
    model: ModelShape
    encoder_weights: int
    longest_row: int
    gpu_bytes: int
    gpus_per_node: int

    @cached_property
    def resources(self) -> ResourcePlan:
        return supposed_resources(self.job)

    @cached_property
    def gpus(self) -> list[GpuUse]:
        return self._of_regeneration() if isinstance(self.job, Regeneration) else self._of_training(self.job)

    @property
    def peak(self) -> GpuUse:
        return max(self.gpus, key=lambda use: use.total)

    @property
    def excess(self) -> int:
        return sum(max(0, use.total - self.gpu_bytes) for use in self.gpus)

    @property
    def _itemsize(self) -> int:
        return 4 if self.job.compute.precision == "fp32" else 2

    def learner_state(self, settings: config.Training, workers: int) -> int:
        """Bytes of weights, gradients and optimiser state on one worker."""
        zero = self.resources.zero
        itemsize = self._itemsize
        model = self.model
        offload = self.job.compute.offload
        heads = model.heads(settings)
        trained = model.trained(settings) + heads
        weights = (model.weights + heads + (model.trained(settings) if settings.lora else 0)) * itemsize
        if zero == 3:
            weights = 0 if offload else weights // workers
            weights += model.output_layer * itemsize if settings.lora else 0  # the reference's own, kept whole
        gradients = trained * itemsize // (workers if zero >= 2 else 1)
        optimiser = trained * (8 if itemsize == 4 else 12) // (workers if zero >= 1 else 1)
        return weights + gradients + (0 if offload else optimiser)

    def _frozen_copies(self, settings: config.Training) -> int:
        reference = self.model.weights * self._itemsize if settings.needs_ref_model and not settings.lora else 0
        return reference + (4 * self.model.heads(settings) if spec_of(settings).scorer == CRITIC else 0)

    def _learner(self, settings: config.Training, workers: int) -> int:
        compute = self.job.compute
        itemsize = self._itemsize
        model = self.model
        # Unless it is set, a pack is as large as free memory allows, so only the smallest must fit.
        tokens = compute.pack_tokens or max(_SMALLEST_PACK, self.longest_row)
        activations = tokens * memory.activation_bytes(model.config, itemsize, True, compute.recompute)
        logits = memory.OUTPUT_LAYER_BYTES + 3 * model.output_layer * itemsize
        training = self.learner_state(settings, workers) + self._frozen_copies(settings) + activations + logits
        loading = 0 if self.resources.zero == 3 else model.weights * (itemsize if settings.lora else 4)
        return _CUDA_CONTEXT + max(loading, training)

    def _in_turns(self, settings: config.Training, workers: int, name: str, generator: int) -> list[dict[str, int]]:
        """The roles on a shared GPU. vLLM sleeps while the learner trains, unless their work overlaps."""
        training = {"learner": self._learner(settings, workers), name: generator, "scorer": self._scorer()}
        if name != "vLLM" or (isinstance(settings, config.OnPolicy) and settings.overlap):
            return [training]
        resting = _CUDA_CONTEXT + self.learner_state(settings, workers) + self._frozen_copies(settings)
        return [training | {name: _CUDA_CONTEXT}, training | {"learner": resting}]

    def _tree_decoder(self) -> int:
        weights = (self.model.weights + self.model.output_layer) * self._itemsize
        return _CUDA_CONTEXT + weights + memory.OUTPUT_LAYER_BYTES + memory.SMALLEST_CACHE_BYTES

    def _generator(self, role: Role, sampling: SamplingParams) -> tuple[str, int]:
        engine = self.resources.engine_of(role, [sampling])
        if not engine.kind.reserves_memory:
            return "tree decoder", self._tree_decoder()
        weights = self.model.weights * self._itemsize // engine.devices
        needed = weights + memory.VLLM_WORKING_BYTES + memory.SMALLEST_CACHE_BYTES
        share = engine.memory or memory.vllm_share(weights, self.gpu_bytes, engine.shares_device)
        if needed > share * self.gpu_bytes:  # it would not start; this is the GPU on which it would
            return "vLLM", int(needed / share)
        return "vLLM", _CUDA_CONTEXT + int(share * self.gpu_bytes)

    def _scorer(self) -> int:
        copies = 4 if self._itemsize == 4 else 6  # close calls are scored again in fp32
        return _CUDA_CONTEXT + self.encoder_weights * copies + memory.SMALLEST_CACHE_BYTES

    def _together(self, stage: str, roles: dict[str, int], shared: bool) -> list[GpuUse]:
        return [GpuUse(stage, roles)] if shared else [GpuUse(stage, {name: size}) for name, size in roles.items()]

    def _of_regeneration(self) -> list[GpuUse]:
        generators = self.resources.overlapped[0]
        name, size = self._generator(generators, sampling_of(self.job.candidates, 0))
        return self._together("generate", {name: size, "scorer": self._scorer()}, generators.gpus < 1)

    def _runs_whole_models(self, job: Job) -> bool:
        """Whether a stage needs a model on one GPU, because vLLM cannot do its work or was not asked to."""
        has_heads = any(spec_of(each).scorer != LOG_PROBABILITY for each in job.methods.values())
        ranks = job.evaluate.rankers or job.evaluate.typing or job.reward.outcome
        return bool(job.compute.tensor_parallel == 1 or has_heads or ranks or job.suggest.models != ())

    def _of_training(self, job: Job) -> list[GpuUse]:
        resources = self.resources
        uses = []
        for label, settings in trained_models(job).items():
            if sampling := spec_of(settings).method.rollout_sampling(settings, job.candidates, 0):
                name, size = self._generator(resources.generator, sampling)
                workers = resources.loop_learner.workers
                if job.compute.layout == "shared":
                    turns = self._in_turns(settings, workers, name, size)
                    uses.append(max((GpuUse(f"train {label}", roles) for roles in turns), key=lambda use: use.total))
                else:
                    roles = {"learner": self._learner(settings, workers), name: size, "scorer": self._scorer()}
                    uses += self._together(f"train {label}", roles, shared=False)
            else:
                uses.append(GpuUse(f"train {label}", {"learner": self._learner(settings, resources.learner.workers)}))
        uses.append(GpuUse("generate", dict([self._generator(resources.generating, SamplingParams())])))
        if self._runs_whole_models(job):
            uses.append(GpuUse("beams, ranking and indexing", {"tree decoder": self._tree_decoder()}))
        uses.append(GpuUse("score", {"scorer": self._scorer()}))
        return uses

    def host_memory_and_disk(self) -> tuple[int, int]:
        in_fp32 = 4 * self.model.weights
        processes = min(self.gpus_per_node, self.job.compute.gpus or 1)
        loading = processes * (in_fp32 + _PROCESS)
        if isinstance(self.job, Regeneration):
            return loading, in_fp32
        if self.resources.zero == 3 and not self._runs_whole_models(self.job):
            loading = in_fp32 + processes * _PROCESS  # its workers share one copy, mapped from its files
        all_settings = trained_models(self.job).values()
        trained = max((self.model.trained(each) + self.model.heads(each) for each in all_settings), default=0)
        offloaded = 16 * trained * processes // self.resources.learner.workers if self.job.compute.offload else 0
        # The first worker gathers a whole model to export it or to sync it.
        return loading + offloaded + 2 * in_fp32, 2 * in_fp32 + 12 * trained


def supposed_resources(job: Any) -> ResourcePlan:
    """The plan on a cluster that has the GPUs which the job asks for."""
    return plan_resources(job.compute, ClusterResources.supposing(job.compute.gpus), job.task == "generate")


def trained_models(job: Job) -> dict[str, config.Training]:
    base: dict[str, config.Training] = {BASE: job.base} if job.base else {}
    return base | job.methods | ({VALUE: job.value} if job.reward.outcome else {})


def encoder_weights(encoder_config: Any, layer: int) -> int:
    """Counts the encoder's weights up to `layer`, since BERTScore loads none above it."""
    encoder_config.num_hidden_layers = min(layer, encoder_config.num_hidden_layers)
    return parameter_count(encoder_config, AutoModel)
