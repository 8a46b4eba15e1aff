# DT with LoRA on an instruction-tuned model as it is, sized for two cores. It downloads ABCD unless you give data.path.
out: runs/smollm-lora
data: {name: abcd, limit: {train: 48, dev: 4, test: 24}}
model: HuggingFaceTB/SmolLM2-135M-Instruct
context: {window: 256}
base: none
candidates: {count: 1, search: sample, temperature: 0.7}
methods:
  dt: {epochs: 1, lr: 1.0e-3, batch: 1, warmup: 0.1, lora: {rank: 16}}
evaluate: {top_k: 1}
suggest: {models: []}
