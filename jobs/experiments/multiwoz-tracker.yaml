# State tracking on two cores: t5-small reads the real test dialogues, and the same with the base model's replies.
# It downloads MultiWOZ 2.2 unless you give data.path=FOLDER.
out: runs/multiwoz-tracker
data: {name: multiwoz, limit: {train: 1399, dev: 24, test: 50}}
model: distilbert/distilgpt2
base: {epochs: 1, lr: 5.0e-4, batch: 4, warmup: 0.03, schedule: linear, softmax_sample: 4096}
methods: {}
tracker: {model: google-t5/t5-small, ask: state, epochs: 1, lr: 1.0e-3, warmup: 0.05, batch: 2, rows: 3, length: 384}
evaluate: {top_k: 1}
suggest: {models: []}
compute: {pack_tokens: 640}
