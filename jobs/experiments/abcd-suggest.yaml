# Suggestions as they are served, against the paper's list of greedy plus beams. It can reuse=[runs/recommended].
out: runs/abcd-suggest
data: {name: abcd, limit: {train: 1604, dev: 150, test: 250}}
model: distilbert/distilgpt2
context: {include: [tool]}
base: {epochs: 2, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
methods: {}
evaluate: {top_k: 3, perplexity: null}
suggest: {models: [tf], calibrate: 150, evaluate: true}
