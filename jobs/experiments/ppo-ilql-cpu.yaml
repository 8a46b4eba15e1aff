# A short run of PPO, and of ILQL as a ranker, sized for two cores. It can reuse=[runs/abcd-cpu].
out: runs/ppo-ilql-cpu
data: {name: abcd, limit: {train: 1604, dev: 150, test: 64}}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.2}
methods:
  ilql: {epochs: 1, batch: 8, lr: 3.0e-4, top_layers: 1, polyak: 0.5, regulariser: cql, softmax_sample: 2048}
  ppo: {rounds: 3, dialogues: 32, passes: 2, batch: 4, lr: 2.0e-5, top_layers: 2}
evaluate: {top_k: 1, rankers: [tf, ilql]}
suggest: {models: []}
