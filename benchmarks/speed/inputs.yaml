# The model and the scored candidates that `make bench` runs on, unless it is given a finished run.
out: runs/bench
data: {name: abcd, limit: {train: 320, dev: 32, test: 10}}
base: {epochs: 1, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, share: 0.4}
methods: {tf_top: {epochs: 1}}
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
compute: {runner: in-process}
