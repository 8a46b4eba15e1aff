# A 7B instruction-tuned model on eight 80 GB GPUs. It has never run; `offrl rehearse` works out its memory.
out: runs/qwen-7b
data: {name: abcd, shard_size: 256}
model: Qwen/Qwen2.5-7B-Instruct
context: {window: 2048, max_new_tokens: 64, include: [system, tool]}
base: {epochs: 2, lr: 2.0e-4, batch: 16, warmup: 0.03, lora: {rank: 16}}
candidates: {count: 8, search: sample, temperature: 0.7}
methods:
  mrt: {epochs: 1, lr: 1.0e-4, batch: 16, lora: {rank: 16}}
  dt: {epochs: 2, lr: 1.0e-4, batch: 16, lora: {rank: 16}}
evaluate: {top_k: 3}
compute: {gpus: 8, zero: 2, recompute: true, pack_tokens: 8192}
