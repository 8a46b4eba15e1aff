# Learns from whether the other person really donated, on Persuasion for Good (Wang et al. 2019, Apache 2.0).
# Give data.path and reward.outcome.table. To suit one core, it starts from the pretrained model and trains little of it.
out: runs/persuasion
data: {path: persuasion/chats.jsonl, dev_share: 0.05, test_share: 0.2}
reward: {outcome: {field: donated, table: persuasion/outcomes.csv}, encoder: FacebookAI/roberta-base}
base: none
context: {max_new_tokens: 4}
value: {epochs: 1, top_layers: 1}
methods: {}  # add `awr` to train on the values
evaluate: {top_k: 1, perplexity: null}
suggest: {models: []}
