# Nine methods and a control, from the base model and candidates of jobs/experiments/selector-ranker-cpu.yaml.
# Each trains the whole model, for at most eight minutes of one core with bf16. See docs/results.md.
out: runs/every-method-cpu
data: {name: abcd, limit: {train: 800, dev: 80, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.17}
methods:
  control: {lr: 2.0e-4, softmax_sample: 4096}
  tf_all: {epochs: 1, warmup: 0.1, softmax_sample: 4096}
  tf_top: {epochs: 1, warmup: 0.1, softmax_sample: 4096}
  dt: {epochs: 2, gold: false, lr: 3.0e-4, warmup: 0.1, softmax_sample: 4096, validate_every: 2}
  quark: {rounds: 2, collect: {count: 3}, gold: false, lr: 3.0e-4, warmup: 0.1, softmax_sample: 4096, validate_every: 2}
  mrt: {epochs: 2, warmup: 0.1, softmax_sample: 4096}
  dpo: {epochs: 1, gold: false, lr: 2.0e-5, warmup: 0.1}
  # With so few steps, target heads that follow at the default rate would never leave zero.
  ilql: {epochs: 2, gold: false, polyak: 0.5, gamma: 1, regulariser: cql, alpha: 0, eta: 4, lr: 2.0e-4, warmup: 0.1, softmax_sample: 512, validate_every: 2}
  ppo: {rounds: 8, dialogues: 20, samples: 2, batch: 4, passes: 1, lr: 5.0e-5, temperature: 0.7, kl: 0.01, kl_target: null, value_weight: 0.5, validate_every: 8}
  grpo: {rounds: 8, dialogues: 12, samples: 4, batch: 2, lr: 5.0e-5, temperature: 0.7, kl: 0.01, validate_every: 8}
evaluate: {top_k: 1, rankers: [ilql, tf], perplexity: null}
suggest: {models: []}
