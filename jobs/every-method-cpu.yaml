# Nine methods and a control, from the base model and candidates of jobs/selector-ranker-cpu.yaml.
# Each trains its top two layers for a few minutes of one core. See docs/results.md.
out: runs/every-method-cpu
data: {name: abcd, limit: {train: 800, dev: 80, test: 250}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
candidates: {count: 5, search: beam, share: 0.17}
methods:
  # No candidate passes a threshold of 1, so this learns only the agents' own replies.
  control: {kind: tf_top, threshold: 1, epochs: 3, <<: &supervised {top_layers: 2, lr: 2.0e-4, warmup: 0.1, softmax_sample: 4096}}
  tf_all: {epochs: 1, <<: *supervised}
  tf_top: {epochs: 2, <<: *supervised}
  dt: {epochs: 2, <<: *supervised, lr: 4.0e-4}
  mrt: {epochs: 1, <<: *supervised}
  dpo: {epochs: 1, top_layers: 2, lr: 1.0e-5, warmup: 0.1, pairs: 2}
  # With so few steps, target heads that follow at the default rate would never leave zero.
  ilql: {epochs: 1, <<: *supervised, lr: 3.0e-4, polyak: 0.3, gamma: 1, regulariser: cql, alpha: 0.005, eta: 4}
  quark: {rounds: 2, collect: {count: 2}, <<: *supervised, lr: 4.0e-4, validate_every: 2}
  ppo: {rounds: 5, dialogues: 16, passes: 1, top_layers: 2, lr: 3.0e-5, temperature: 0.7, continuous: true, kl: 0.02}
  grpo: {rounds: 4, dialogues: 12, batch: 2, samples: 4, top_layers: 2, lr: 3.0e-5, temperature: 0.7, continuous: true}
evaluate: {top_k: 1, rankers: [], perplexity: null}
suggest: {models: []}
