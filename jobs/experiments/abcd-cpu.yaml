# The main job, sized for two cores. It downloads ABCD unless you give data.path=FOLDER.
out: runs/abcd-cpu
data: {name: abcd, limit: {train: 1604, dev: 150, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.2}
reward: {kind: bertclick, threshold: 0.6, encoder: FacebookAI/roberta-large}
methods:
  tf_top: {epochs: 1, lr: 1.0e-4, warmup: 0.1, softmax_sample: 4096}
  dt: {epochs: 3, lr: 3.0e-4, warmup: 0.05, top_layers: 2, mark_history: true, softmax_sample: 4096, select: reward, gold: true}
evaluate: {top_k: 1}
suggest: {models: []}
