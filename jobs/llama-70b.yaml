# A 70B model with LoRA on two nodes of eight 80 GB GPUs. It has never run; `offrl rehearse` works out its memory.
out: runs/llama-70b
data: {name: abcd, shard_size: 256}
model: meta-llama/Llama-3.3-70B-Instruct
context: {window: 2048, max_new_tokens: 64, include: [system, tool]}
base: {epochs: 1, lr: 1.0e-4, batch: 32, warmup: 0.03, lora: {rank: 16}}
candidates: {count: 8, search: sample, temperature: 0.7}
methods:
  tf_top: {epochs: 1, lr: 1.0e-4, batch: 32, lora: {rank: 16}}
evaluate: {top_k: 1}
# Indexing and `offrl serve` need the whole model on one GPU, so serve its folder with vLLM instead.
suggest: {models: []}
compute: {gpus: 16, zero: 3, recompute: true, pack_tokens: 8192, tensor_parallel: 4}
