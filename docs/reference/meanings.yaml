# The words of the generated pages. Names, types and defaults come from the code. After a change, run generate.py.
openings:
  job: |
    # Job keys

    ```sh
    offrl run job.yaml base.epochs=2 methods.dt.bins=4 'evaluate.rankers=[tf, dt]'
    ```

    A job is one YAML file, and any key can be changed on the command line. Only `out`, and `data.path` or `data.name`, are required.
    Relative paths start from the current folder. An unknown or repeated key is an error. `offrl init DATA` writes a commented job, and
    editors can check one against [the JSON schema](../../offrl/job.schema.json).
  commands: |
    # Commands

    `KEY=VALUE` after `JOB` changes a [job key](job.md). After `DATA` it says [how to read the files](job.md#reading-options), and
    `init`, `inspect`, `convert` and `draft` also take `clean.*`. `run`, `demo`, `generate`, `import` and `rehearse` start Ray when work is left
    to do, and so does `serve --replicas`. See also the [exit statuses](python.md#exit-statuses).
  routes: |
    # Routes

    [`offrl serve`](../guides/serve.md) answers these. `GET /openapi.json` is their schema, and `GET /` is a page to try them on.
    Bodies are JSON of up to 256 KB, and must arrive within 20 seconds.

# Each section lists the keys of the class `of`, without those that are the same as in the class `less`.
sections:
  - {title: Top level, of: Job}
  - {title: data, of: Data, less: Reading, about: "See [Read your chats](../guides/data.md)."}
  - title: Reading options
    of: Reading
    about: These go under `data`. Commands that take `DATA` accept them too, as in `offrl inspect chats.csv data.agent=Sam`.
  - {title: data.columns, of: Columns, about: Each names a column or key. `none` ignores one that would be recognised.}
  - {title: data.limit, of: Limits}
  - {title: data.days, of: Days}
  - {title: clean, of: Clean, about: "See [Privacy](../guides/privacy.md)."}
  - {title: context, of: Context}
  - {title: grounding, of: Grounding, about: "See [Grounding](../guides/grounding.md)."}
  - {title: candidates, of: Candidates}
  - {title: teacher, of: Teacher, about: "See [Distil a teacher](../guides/regenerate.md#distil-a-teacher). A lone name stands for `model`."}
  - {title: evaluate.models, of: Writer, about: "Each label's keys. A lone name stands for `model`."}
  - {title: endpoint, of: Endpoint, about: "Under `teacher`, `evaluate.models.LABEL` or a generating job. A lone URL stands for `url`."}
  - {title: reward, of: Reward, about: "See [Rewards](../guides/rewards.md)."}
  - {title: reward.outcome, of: Outcome, about: "See [Outcomes](../guides/outcomes.md). A lone name stands for `field`."}
  - {title: reward.judge, of: Judge}
  - {title: Training settings, of: Training, about: "`base`, `value` and every method take these. Their own tables give any other default."}
  - {title: lora, of: Lora}
  - {title: base, of: Base, less: Training, about: "[The base model](../methods/tf.md). `base: none` trains nothing."}
  - title: methods
    about: "A mapping from label to settings. `kind` defaults to the label, so `dt4: {kind: dt, bins: 4}` is a second DT."
  - {title: A method's own candidates, of: SamplingSettings, about: "A method's `candidates`, and Quark's `collect`. What is left out is the job's."}
  - {title: search, of: Search, about: "See [Tune each method](../guides/compare.md#tune-each-method)."}
  - {title: A range, of: Range, about: "In `search.space`. Its numbers are whole if both ends are."}
  - {title: value, of: Value, less: Training, about: "In a job with `reward.outcome`, this trains the [value models](../methods/value.md)."}
  - {title: evaluate, of: Evaluate}
  - title: suggest
    of: Suggest
    about: "These prepare models for [serving](../guides/serve.md): one pass over the training chats, replies to 1,000 of their turns, and scored suggestions for some dev chats."
  - {title: selector, of: Selector, about: "`selector: {}` trains a [selector](../guides/selection.md#in-the-main-job)."}
  - {title: selector.strategy, of: Truncation}
  - {title: tracker, of: Tracker, about: "`tracker: {}` adds [state tracking](../guides/compare.md#state-tracking)."}
  - {title: compute, of: Compute, about: "Changing these leaves finished stages valid, except `engine` and `precision`."}
  - {title: Generating alone, of: Regeneration, about: "The keys of a job with `task: generate`. See [Regenerate a dataset](../guides/regenerate.md)."}
  - {title: Response selection, of: Selection, about: "The keys of a job with `task: select`. See [the guide](../guides/selection.md)."}
  - {title: "Response selection: training", of: SelectorTraining}
  - {title: "Response selection: negatives", of: Negatives}
  - {title: "Response selection: methods", of: Contender, less: Truncation, about: "Each takes the keys of [`selector.strategy`](#selectorstrategy), and:"}
  - {title: "Response selection: evaluate", of: HeldOut}

# By class. A key that a class lacks is looked up in its parents.
keys:
  Corpus:
    data: "[Which chats, and how to read them](#data)"
    clean: "[What to remove from the text](#clean)"
    context: "[What the model reads](#context)"
  Experiment:
    out: "The run folder: a path, or a URI that PyArrow can write"
    seed: Fixes the order of training, the sample of dialogues, sampled replies and the bootstrap
    reuse: Other run folders whose finished stages are read in place. They must still exist when this job runs again
    sweep: From any other dotted key to a list of values. See [Sweeps](../guides/compare.md#sweeps)
    compute: "[Devices and processes](#compute)"
  Job:
    task: Or [`generate`](#generating-alone), [`select`](#response-selection)
    seeds: Trains each method once for each seed, from the same base model and candidates. The first keeps its label; the others are `LABEL.seedN`. Intervals then hold the spread between seeds. With a `search`, three by default
    teacher: "[A model that writes the candidates](#teacher), and is a row of the report"
    search: "[Tuning each method on dev](#search)"
    model: "A causal language model: a hub name, a folder or a folder's URI"
    grounding: "[Fields and articles for the prompt](#grounding)"
    base: "[Training the base model](#base)"
    candidates: "[The replies that methods learn from](#candidates)"
    reward: "[What a reply earns](#reward)"
    methods: "[The models to train from the base model](#methods). With a teacher or a reward other than BERTScore's, the default lacks `click`; with outcomes it is `control` and `awr`"
    value: "[Training the value models](#value)"
    selector: "[A cross-encoder to train](#selector)"
    tracker: "[A state tracker to train](#tracker)"
    evaluate: "[What the report measures](#evaluate)"
    suggest: "[Preparing models to be served](#suggest)"
  Data:
    path: A file, folder, glob or URI, or a [list](../guides/data.md#several-sources). It may be a dataset from `offrl generate`, or a finished run
    name: A corpus to download, or `synthetic`, the demo's chats. `path` wins if both are given
    mirror: A server to download from, with the paths of raw.githubusercontent.com
    dialogues: How many `synthetic` chats to make; 140 if left out
    limit: A number keeps the first N dialogues of each split. [A mapping](#datalimit) sets them apart
    dev_share: The share cut from the training dialogues when no file is named after the dev split
    test_share: The same, for the test split
    dev_from: Dialogues that start on or after this date go to the dev split
    test_from: The same, for the test split
    days: In place of those dates, [a rolling window](#datadays) counted back from the newest dialogue. Older ones are left out
    shard_size: "Dialogues in a Parquet shard, the unit of fan-out and of resuming. If left out, `task: generate` uses 256 on GPUs, and eight for each call in hand at an endpoint"
  Reading:
    encoding: Such as `cp1252` or `utf-16`
    key: The key that holds a record's messages, if several could
    columns: "[Names of columns](#datacolumns)"
    agent: The speakers who are agents. Every other unknown speaker is then a customer
    roles: From speaker to `user`, `assistant`, `system` or `tool`
    dates: How to read 02/03/2024 or 25/03/14
    sheet: The xlsx sheet, if several hold chats
    quotes: "`false` for delimited files in which a quotation mark is ordinary text"
    rating_scale: The worst and best logged rating; 0 and 1 if left out
    opener: The role of whoever speaks first in each chat. Other unknown speakers get the opposite one
    notes: Keeps internal notes, as `system` messages
    html: Whether every message is HTML
    bad_rows: "`skip` sets a bad row aside and counts it"
  Columns:
    conversation: The conversation's id
    customer: Who the customer is, so that [the privacy rule](../guides/privacy.md#the-rule) counts their chats once
    speaker: Who is speaking
    text: The message
    time: When it was sent
    order: Its turn number
    author: The person, where `speaker` is only a role
    id: In threads, the message's id
    parent: In threads, the id of the message that it answers
    context: In feedback, the chat so far
    suggestion: In feedback, the reply that was shown
    reward: In feedback, whether it was used, or its rating
    sent: In feedback, what the agent sent
    note: The flag of an internal note. It is true for a note, unless its name says public or visible
    question: In a fine-tuning set, the prompt
    answer: In a fine-tuning set, the reply
    chosen: In a preference pair, the better reply
    rejected: In a preference pair, the worse reply
  Limits:
    train: "The most training dialogues. In `task: generate` it also caps chats that have no split"
    dev: The most dev dialogues
    test: The most test dialogues
  Days:
    train: Days of training dialogues
    dev: Days of dev dialogues, after those
    test: Days of test dialogues, which are the newest
  Clean:
    handles: Drops leading @handles, and replaces others with `[handle]`
    signatures: Drops an agent's closing `^AB`, `-Sam`, or farewell and name on lines of their own
    mask: These become `[email]`, `[phone]` and `[card]`
    region: Masks only phone numbers that are valid when dialled from this country. By default, any country's
    keep: Your team's own addresses and phone numbers, beside those that are [found in the chats](../guides/privacy.md#masking)
    patterns: From a name to a regular expression, whose matches become `[name]`
  Context:
    window: The most tokens in a prompt. When a chat outgrows it, the start jumps forward by whole turns until it is half full, so that many turns share a trunk
    sliding: Cuts by tokens at every turn, as Sodhi et al. do with a window of 96. Turns then share nothing, which is much slower
    include: Puts these messages in the context. They are never trained on
    max_new_tokens: The longest generated reply
    template: Uses the model's own [chat template](../guides/models.md#chat-templates) in place of offrl's markers. By default, if it has one
  Grounding:
    fields: The conversation's fields that open the prompt
    articles: A file or folder of help-centre articles
    retriever: Or your own `module:function`
    count: Passages for a turn
    words: The most words in each
  Candidates:
    count: Replies for each agent turn. The gold reply is added. 0 trains on logged suggestions alone
    search: "`beam` and `sample` ask the base model. `logs` takes [stock replies](../methods/tf_top.md#stock-replies). A teacher, or a generating model that offrl did not train, samples by default"
    temperature: For sampling
    top_p: Samples from the fewest tokens that hold this share of the probability
    dev_share: The share of dev dialogues to validate on, if not `share`
    share: The share of train and dev dialogues that methods train and validate on. A smaller share is part of a larger one, and every dialogue with logged clicks is in
  SamplingSettings:
    count: Replies for each agent turn
    search: How they are found
    temperature: For sampling
  Writer:
    model: A hub name, a folder, or a name at `endpoint`
    endpoint: "[An OpenAI-compatible server](#endpoint)"
    system: The system prompt. By default, one that asks for the agent's next message
    context: "[What it reads and writes](#context). For a model that offrl did not train, `window` is 2048 and `max_new_tokens` 128 by default"
  Teacher:
    improve: Shows it the agent's real reply to improve on, in training chats only
  Endpoint:
    url: Such as `http://127.0.0.1:8001/v1`
    key: The environment variable that holds its key
    concurrency: Calls in hand at once, for the whole job
    budget: The most tokens to spend, prompts included, over all of the job's attempts
    retries: After a timeout, 429 or 5xx
  Search:
    trials: Settings to try for each method. The first is the job's own
    space: By label and key, a list of values or [a range](#a-range). A method that is left out varies `lr_scale` from 0.25 to 4
    stop_early: Stops the trials that are below their method's median half-way
    parallel: Models to train at once. By default, as many groups of `compute.workers` as the GPUs, or else the nodes, hold
  Range:
    low: The least value
    high: The greatest
    log: Draws evenly on a log scale
  Reward:
    kind: "`bertclick`, `strict_click`, `bertscore`, `bleurt`, `learned`, `judge`, `module:function` or an installed reward's name: one alone, or a mapping of those to weights"
    threshold: A BERTScore above this is a click. It was chosen for roberta-large, and must be given for raw scores, whose `baseline` is 0
    encoder: BERTScore's encoder. Scores from different encoders are not comparable. `none` leaves it out, for a reward that needs none
    layer: The encoder's layer. Needed for an encoder that the `bert_score` package has no table for
    baseline: The raw F1 that is rescaled to 0. Needed in the same case
    bleurt: A BLEURT checkpoint, for the metric and the reward
    outcome: "[How each conversation ended](#rewardoutcome)"
    judge: "[A language model that rates replies](#rewardjudge). It makes `judge` the default `kind`"
    concurrency: Calls in hand at once, for the judge and for an async function
  Outcome:
    field: A conversation's field, or a column of `table`
    table: A second table, joined by the conversation's id
    id: That table's column of ids
    scale: The worst outcome and the best. By default, the lowest and highest in training
  Judge:
    url: An OpenAI-compatible server
    model: The model's name there
    rubric: What a good reply does
    fields: The conversation's fields to show it
    retries: After a timeout, 429 or 5xx
    cache: Where each machine keeps its ratings
  Optimising:
    lr: "AdamW's peak rate. If `null`, it [follows the method, the model and the run](../methods/README.md#default-rates)"
    batch: Dialogues in a step, over all workers. If left out, it is rounded up to a multiple of the GPU learners
    betas: AdamW's
    weight_decay: AdamW's
    schedule: How the rate falls
    warmup: The share of training over which the rate rises from zero
    clip: The largest gradient norm
    validate_every: In epochs or rounds; the last is always validated. The best validated model is kept
    epochs: Passes over the training data
    dropout: Uses the model's own dropout
  Training:
    lr_scale: Multiplies `lr`, given or default
    top_layers: Trains only this many last layers. The embeddings stay frozen, reward tokens' too
    lora: "`lora: {}` trains [adapters](#lora) alone"
    kind: Which method this is
    candidates: "[Its own candidates](#a-methods-own-candidates), in place of the job's"
    gold: Trains on gold replies too, unless this is false. DT, Quark and DPO still use them if no candidate is good
  Lora:
    rank: The rank of each [adapter](../guides/models.md#lora)
    alpha: Its scale
  Supervised:
    softmax_sample: "Computes the training softmax over about this many tokens: the commonest, the step's own, and a weighted sample of the rest. It saves most of a small model's output layer, at [some cost in loss](../results.md#speed). Validation is exact. Not for Quark with `kl` or `entropy`"
  Offline:
    select: "`reward` keeps the epoch whose greedy replies earn most on dev, and runs in the actor loop"
  TfTop:
    threshold: Keeps candidates that score above it. By default, the reward's
    quantile: Or keeps those at or above this quantile of training scores
  Binned:
    bins: Reward tokens
    edges: With `fixed`, two bins meet at `threshold`, and K bins at j/K. `quantile` uses the training scores' quantiles
    threshold: By default, the reward's
    mark_history: Puts the top token before earlier agent turns too, as the code of Sodhi et al. does
  Ilql:
    tau: The expectile
    gamma: The discount
    alpha: The regulariser's weight
    eta: How strongly the critic steers decoding. 0 is the base model
    polyak: The target heads' step. By default 50 over the run's steps, from 0.005 to 0.5
    regulariser: What holds down Q for tokens that the data lacks
    rank_by: "`v` ranks by V before the end marker, and `q` by Q at it. `blend` adds V to the log-probability, with a weight that is chosen on dev"
    standardise: Scales rewards to mean 0 and variance 1
  Dpo:
    beta: The margin's scale
    threshold: A reply that scores above it can be the chosen one. By default, the reward's
    pairs: The most pairs for a turn
  Mrt:
    sharpness: Candidates are weighted by their probability to this power
    blend: The share of the reward that is BERTScore, where positive, in place of the click
    anchor: The weight of the best reply's mean token loss, which keeps probability on the list
  Quark:
    rounds: Passes over the pool. The model adds to it before each but the first
    collect: "[How it finds replies](#a-methods-own-candidates) in rounds after the first. By default, as `candidates`"
    pool: "`replace` trains on the newest round alone"
    kl: The weight of a KL penalty
    entropy: The weight of an entropy bonus
  OnPolicy:
    rounds: Rounds of sampling and training
    dialogues: A round samples replies for every turn of this many dialogues. If left out, it is rounded up as `batch` is
    samples: Replies for each turn
    passes: Over a round's replies
    temperature: For sampling
    ratio_clip: How far a token's probability ratio may leave 1
    continuous: Rewards BERTScore in place of the click
    overlap: "[Samples the next round](../methods/README.md#the-actor-loop) during this one's update. It needs a `temperature` of 1, which is then the default"
    kl: The KL penalty's weight
  Ppo:
    gamma: GAE's discount
    lam: GAE's λ
    value_weight: The value loss's weight
    value_clip: How far a value may move from its estimate at sampling
    kl_target: "`kl` adapts toward this KL for a reply. `null` fixes it"
    kl_horizon: Over this many replies
  Click:
    bank: The most logged replies to score
    imitation: The weight of the gold reply's mean token loss
    aim: "`keystrokes` multiplies each chance by the reply's length"
  Awr:
    weights: "[What a reply's advantage is](../methods/awr.md)"
    beta: The advantage's scale
    cap: The largest weight
  Plugin:
    loss: A `module:function`. An installed method's name stands for this kind with its function
    options: The function's keyword arguments
  Value:
    gamma: The discount for each later reply
  HeldOut:
    split: Use `dev` while tuning
    resamples: For the bootstrap; from 1,000 to 10 million
  Evaluate:
    top_k: Scores the greedy reply and `top_k` − 1 beams, for the best of the first k
    rankers: Labels to evaluate as [rankers](../guides/compare.md#rankers) of the base model's candidates; `tf` and `value` are allowed. By default, the ILQL methods
    ranked: The length of that list
    perplexity: The model for that metric, or `null`
    models: "[Other models](#evaluatemodels) to add as rows of the report, by label"
    words: Whether to add the [word baseline](../methods/click.md). By default, with a `click` method
    typing: Labels whose completions are [replayed key by key](../guides/compare.md#metrics)
    replay: A feedback log, on which each method is [compared with the live model](../guides/retrain.md#replay)
    live: One of our models, as the row `live` that the verdict [compares every other with](../guides/retrain.md)
  Suggest:
    models: The labels to prepare; all by default. On two cores, each takes several minutes
    turns: The most training turns to draw replies and drafts from
    calibrate: The dev dialogues that confidences are fitted on, rounded up to whole shards
    evaluate: Reports suggestions on `evaluate.split`, rather than on those dev dialogues
    macros: A local file of [macros](../guides/serve.md#macros). Every model gets a ranker that is learnt from the agents' picks
  SelectorTraining:
    learns: "`pairs` uses the Bradley-Terry loss"
  Selector:
    model: The encoder to start from
    trained: A finished selector's folder, in place of all the other keys
    length: The most tokens in one input
    strategy: "[How a long input is cut](#selectorstrategy)"
  Truncation:
    kind: "[The strategy](../guides/selection.md#long-dialogues). Under `methods`, it defaults to the label"
    head: For `hybrid`, the opening tokens to keep. By default, a quarter of `length`
    drop: For `longest_first`, which end of the context goes
    pool: For `hierarchical`
    combine: For `combined` and `strides`
    windows: The most that are read, newest first
  Contender:
    trained_as: The strategy that its model is trained with
  Negatives:
    train: Wrong responses for a training turn that has no labelled ones
    test: The same, for a held-out turn
  Selection:
    task: Makes this a selection job
    context: Leave it out. `length` and each strategy set a selector's input
    model: The encoder to start from
    length: The most tokens in one input
    negatives: "[Wrong responses to draw](#response-selection-negatives)"
    training: "[The training settings](#response-selection-training). `batch` counts dialogues, or groups of labelled responses"
    methods: "A label for each [strategy](#response-selection-methods)"
    evaluate: "[The split and the bootstrap](#response-selection-evaluate)"
  Tracker:
    model: The T5 to start from
    slots: The services and their slots, in MultiWOZ 2.2's layout. By default, `schema.json` beside the chats
    ask: "`slot` asks for one value at a time, and `state` for all at once"
    length: The most tokens in one input
    rows: "Rows to draw from each dialogue in an epoch; all by default. A row is a turn and a slot, or with `ask: state` a turn"
    empty: "With `ask: slot`, about this share of those have no value. Slots of the dialogue's own domains are four times as likely"
    dialogues: How many held-out dialogues to track; all by default
    models: With whose replies; all by default
  Regeneration:
    task: Makes this a job that only generates and scores
    out: The dataset's folder or URI
    model: A hub name, a folder, or a name at `endpoint`. One of ours brings its context, cleaning, grounding, encoder and threshold. `none` takes the replies that come with the chats
    clean: "[What to remove from the text](#clean)"
    grounding: "[Fields and articles for the prompt](#grounding)"
    max_unusable_share: The job stops early if more of the replies than this are empty, cut off or refused
    data: "[Which chats](#data)"
    seed: Fixes sampled replies
    candidates: "[How many replies, by `beam` or `sample`](#candidates)"
    reward: "[What to score replies by](#reward), or `none`"
    compute: "[Devices and processes](#compute)"
    max_bad_share: The job fails if more of the rows than this cannot be read
  Compute:
    runner: "`in-process` uses one process and plain torch, with no Ray start-up"
    gpus: How many to use; all by default
    workers: Training processes; by default one for each GPU, or 1. A stage that was stopped part-way can resume with another number, or another `zero`, unless the first release stopped it
    actors: "Generation and scoring processes, each with its own copy of a model; by default one for each GPU, or for each core up to 4. In `task: generate`, the generating pool"
    scorers: "In `task: generate`, the scoring pool. By default each pool gets half of the GPUs or cores"
    readers: Processes that [read large inputs](../guides/regenerate.md#reading) on Ray Data; by default one for 8 generators
    layout: On GPUs, the actor loop's learner, generator and scorer share each device. `separate` gives each role its own, and needs three
    zero: DeepSpeed's ZeRO stage; by default 2 on several GPUs, or else 0
    engine: "`auto` uses vLLM for samples and greedy replies on Ray with GPUs, where it is installed. It uses offrl's `tree` decoder for the rest, including any stage with beams. ILQL's guided decoding always uses `tree`"
    precision: "`auto` is `bf16` where the hardware has instructions for it. bf16 scores within 0.02 of the threshold are computed again in fp32"
    pack_tokens: Tree nodes in one training pass; by default 2048, or from a GPU's free memory. It is halved if a GPU runs out of memory
    checkpoint_seconds: Between checkpoints within an epoch. PPO and GRPO checkpoint only between rounds
    sync_tolerance: The largest mean gap in a token's log-probability between generator and learner after a weight sync; by default 0.005, or 0.25 in bf16
    recompute: Activation checkpointing. See [Memory](../guides/models.md#memory)
    offload: ZeRO's offload to host memory. It makes `zero` 3 by default
    tensor_parallel: GPUs for each vLLM engine
    rehearsal: A process that holds a GPU computes on the CPU. See [Rehearsal](../guides/rehearsal.md)
    verbose: Shows the logs of the workers, Ray, DeepSpeed, NCCL and vLLM
    wait_minutes: How long to [wait](../guides/cluster.md#when-something-is-wrong) for nodes, for room on them, or in a collective
    vllm: "Further arguments for `vllm.LLM`, such as `{max_num_seqs: 128, enforce_eager: true}`"
    vllm_memory: The share of a GPU that vLLM takes; by default 0.85, or from the weights on a shared GPU
    sync: "How trained weights reach the generators: through Ray's object store, or with `layout: separate` by a `broadcast`, which is NCCL between GPUs. That has run only over Gloo"
    remote_code: Lets models run the Python in their own repositories. Pin their revisions
    metrics: Sends a training job's [curves](../methods/README.md#curves) there as well as to TensorBoard

# Added to a command's own help.
commands:
  run: It prints the job's table. `--redo` also makes again all that follows from that model.
  generate: The default is five replies a turn, which are beams for one of our models and samples for any other.
  inspect: It lists counts, drops, unused columns, languages, lengths, duplicates, common replies, personal data and a sample.
  evaluate: The output is that model's entry of `results.json`.
  suggest: 'Each line is `{"suggestions": [{"text": …}]}`.'
  status: A submitted job's line has its id, state, start and run folder.

# For an option with no help of its own. `COMMAND OPTION` replaces one command's help.
options:
  --json: Print JSON in place of tables.
  --port: The port to listen on. 0 takes any free one.
  --examples: Held-out turns to rate.
  --raters: Sheets to write.
  --seed: Fixes the sample and the shuffling.
  "[RUN|ID]": A run folder or a dataset; or the id that `submit` printed, and by default all jobs.
  "[compute.KEY=VALUE]...": Settings of [`compute`](job.md#compute) to check with.
  suggest --ranker: &ranker Order the replies with [another model](../guides/serve.md#order-replies-with-another-model).
  serve --ranker: *ranker
  replay --ranker: *ranker

routes:
  POST /suggest: Replies for the next agent turn
  POST /complete: The next few words after `typed`
  POST /feedback: Logs what the agent did. `stored` says whether it was stored
  POST /passes: Gives a `pass` for a page, in exchange for the server's token
  GET /v1/models/{name}: One of them
  GET /health: "`status`, `models` and `stores`; with `--split` or `--explore`, also `fingerprints`, `split` and `explore`"
  GET /metrics: Prometheus counters of requests, feedback, passes and the cache, and a histogram of latency
  GET /v1/models: The models' names, for OpenAI's clients
  POST /v1/chat/completions: Suggestions for OpenAI's clients

# For a key of a request or an answer with no description of its own, as `KEY` or `SCHEMA.KEY`.
fields:
  suggestions: Best first.
  conversation: Names the conversation, for the cache, a split and the log. By default, a `ticket`'s id.
  k: The most suggestions to give.
  text: The reply.
  cut_off: Whether it hit the length limit.
  stream: Answers with server-sent events. Each suggestion comes whole, since the guard must read it first.
  shown: The texts that the agent saw.
  seconds: The time that the agent took.
  keystrokes: The keys that the agent pressed.
  satisfaction: The customer's rating.
  detail: What was wrong.
  usage: The tokens of the chat within the window, and of all the choices.
  prompt_tokens: Those of the chat.
  completion_tokens: Those of the choices.
  total_tokens: Their sum.
  Completion.id: Unique to this answer.
  Completion.object: "`chat.completion`."
  Completion.created: A Unix time.
  Completion.model: The model that answered.
  Completion.choices: As OpenAI's, with `confidence`, `blanks` and `sources`.
