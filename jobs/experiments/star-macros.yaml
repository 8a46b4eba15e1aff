# Learns which macro an agent picks, on STAR (Mosig et al. 2020, MIT licence). Give data.path and suggest.macros.
# The ranker needs no language model, so the rest of the job is kept as small as it can be.
out: runs/star-macros
data: {path: star/chats}
suggest: {macros: star/macros.jsonl, models: []}
base: none
methods: {}
context: {window: 64, max_new_tokens: 4}
reward: {encoder: distilbert/distilroberta-base}
evaluate: {top_k: 1, perplexity: null}
compute: {runner: in-process}
