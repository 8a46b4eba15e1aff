# Run this with `offrl run FILE`. The same command resumes, and after a change it does only what is new.
# Add --dry-run to see the plan, or try `offrl estimate FILE` for the hours.
# YOURS

# Cards, e-mail addresses and phone numbers are masked, apart from your team's own. `clean` changes that.

# Any causal language model. An instruction-tuned one uses its own chat template; for a large one, add `lora: {}`
# to `base` and to each method, or set `base: none` to start from it as it is.
# MODEL
base: {epochs: 3, warmup: 0.03, schedule: linear}

# The base model writes these for each agent turn, in this share of the dialogues. Raise the share on a GPU.
candidates: {count: 5, search: beam, share: SHARE}

# To show it a ticket's fields and your help centre, set `grounding: {fields: [brand], articles: articles.jsonl}`.

# A reply is a click if it is close enough to what the agent wrote. strict_click also needs the facts to agree.
reward: {kind: bertclick}

# Each label is trained and compared with the base model, tf.
methods:
  # Learns from the agents' replies and from the candidates that would be clicks.
  tf_top: {}
  # Predicts each reply's chance of a click, and picks among the logs' replies and its own. It has had the most clicks.
  click: {}
  # Shows how much of a gain is only further training.
  control: {}

# Use `split: dev` while you try settings, and test once at the end.
evaluate: {split: test, top_k: 3}
