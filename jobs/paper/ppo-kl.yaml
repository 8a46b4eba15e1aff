# Sodhi et al. (2023): PPO's first KL weight. It can reuse=[runs/paper-abcd-80].
out: runs/paper-ppo-kl
data: {name: abcd, shard_size: 256}
model: distilbert/distilgpt2
context: {window: 96, sliding: true, max_new_tokens: 32}
base: {epochs: 10, lr: 1.0e-4, batch: 64, dropout: true}
candidates: {count: 5, search: beam, share: 0.8}
methods:
  ppo: {rounds: 1500, dialogues: 14, batch: 2, validate_every: 100, lr: 5.0e-7,
    samples: 1, passes: 4, temperature: 1, kl: 0.2, kl_target: 6, value_weight: 2.3}
sweep:
  methods.ppo.kl: [0.1, 0.2, 0.4]
evaluate: {top_k: 1}
suggest: {models: []}
compute: {workers: 1}
