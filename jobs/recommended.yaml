# Our most clicks on ABCD: a head that predicts the click, over the logs' replies and the model's own. See docs/results.md.
out: runs/recommended
data: {name: abcd, limit: {train: 1604, dev: 150, test: 250}}
model: distilbert/distilgpt2
context: {include: [tool]}
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 2, search: beam, share: 0.12}
methods:
  click: {softmax_sample: 4096}
evaluate: {top_k: 3, perplexity: null, typing: [click]}
suggest: {models: [click]}
