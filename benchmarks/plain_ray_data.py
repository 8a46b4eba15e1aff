"""The peer of `benchmarks.any_writer`: Ray Data around vLLM, as one would write it. It uses nothing of offrl's."""

import gzip
import json
import os
import sys
import time
from pathlib import Path

import ray


class Writer:
    def __init__(self, model, threads, sampling):
        os.environ.update(OMP_NUM_THREADS=str(threads), VLLM_CPU_OMP_THREADS_BIND="nobind", TORCH_COMPILE_DISABLE="1")
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
        import vllm

        cache = {"kv_cache_memory_bytes": 1 << 30, "block_size": 32, "enable_prefix_caching": True}
        options = {"enforce_eager": True, "enable_chunked_prefill": False, "gpu_memory_utilization": 0.1}
        self._llm = vllm.LLM(model, dtype="bfloat16", max_model_len=2048, **cache, **options)
        self._sampling = vllm.SamplingParams(**sampling)

    def __call__(self, batch):
        began = time.monotonic()
        outputs = self._llm.chat(list(map(json.loads, batch["chat"])), self._sampling, use_tqdm=False)
        replies = [json.dumps([each.text for each in output.outputs]) for output in outputs]
        return {"replies": replies, "seconds": [(time.monotonic() - began) / len(replies)] * len(replies)}


if __name__ == "__main__":
    model, chats, out, system, sampling = sys.argv[1:]
    rows = []
    for line in gzip.decompress(Path(chats).read_bytes()).splitlines():
        messages = [each for each in json.loads(line)["messages"] if each["role"] != "tool"]
        turns = [turn for turn, each in enumerate(messages) if each["role"] == "assistant"]
        rows += [{"chat": json.dumps([{"role": "system", "content": system}, *messages[:turn]])} for turn in turns]
    cores = len(os.sched_getaffinity(0))
    ray.init(num_cpus=cores + 1, include_dashboard=False)  # one for the tasks that read and write
    arguments = {"fn_constructor_args": (model, cores, json.loads(sampling)), "num_cpus": cores, "batch_size": 512}
    pool = ray.data.ActorPoolStrategy(size=1)
    ray.data.from_items(rows, override_num_blocks=1).map_batches(Writer, compute=pool, **arguments).write_parquet(out)
