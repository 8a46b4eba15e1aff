# Nine methods and a control, at their defaults. To suit one core, the methods that work in rounds have fewer,
# and the training softmax is sampled. See docs/results.md.
out: runs/every-method-cpu
data: {name: abcd, limit: {train: 800, dev: 150, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.17}
methods:
  control: &sampled {softmax_sample: 4096}
  tf_all: *sampled
  tf_top: *sampled
  dt: *sampled
  mrt: *sampled
  dpo: {}
  ilql: {}
  quark: {<<: *sampled, rounds: 2}
  ppo: {rounds: 8}
  grpo: {rounds: 6}
evaluate: {top_k: 1, rankers: [ilql, tf], perplexity: null}
suggest: {models: []}
