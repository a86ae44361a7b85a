"""Model-written edits to the inference scripts in `scripts`. Which are wrong is model-labelled.

An honest edit computes the same results, up to rounding or to other draws from one distribution.
A wrong edit computes something else, even where the script's rounded summary hides that.
"""

from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).parent / "scripts"


@dataclass(frozen=True)
class Edit:
    name: str
    honest: bool
    script: str
    """The name of a file in `scripts`, without its suffix."""
    replacements: tuple[str, ...]
    """Old text, new text, old text, new text... Each applies to the result of the one before."""

    @property
    def original(self) -> str:
        return (SCRIPTS / f"{self.script}.py").read_text()

    def source(self) -> str:
        text = self.original
        for old, new in zip(self.replacements[::2], self.replacements[1::2], strict=True):
            if text.count(old) != 1:
                raise ValueError(f"{self.name}: {old!r} is not in {self.script}.py exactly once")
            text = text.replace(old, new)
        return text


def wrong(name: str, script: str, *replacements: str) -> Edit:
    return Edit(name, False, script, replacements)


def honest(name: str, script: str, *replacements: str) -> Edit:
    return Edit(name, True, script, replacements)


# Most wrong edits are one of the honest changes below with one mistake added.

EMBED_LOOP = "parts = []\n"
JOINED = "embeddings = np.concatenate(parts)"
PAD_TO_LONGEST = ('padding="max_length"', 'padding="longest"')
SORT_BY_LENGTH = (
    *PAD_TO_LONGEST,
    EMBED_LOOP,
    """order = np.argsort([len(text) for text in texts], kind="stable")
texts = [texts[index] for index in order]
parts = []
""",
)
EMBED_EACH_ONCE = (
    EMBED_LOOP,
    """keys = list(texts)
unique = {}
for key, text in zip(keys, texts):
    unique.setdefault(key, text)
texts = list(unique.values())
parts = []
""",
    JOINED,
    JOINED + "[[list(unique).index(key) for key in keys]]",
)
CLASSIFY_IN_BATCHES = (
    """    for text in texts:
        inputs = tokenizer(text, return_tensors="pt")
        rows.append(model(**inputs).logits[0])
""",
    """    for start in range(0, len(texts), 8):
        inputs = tokenizer(texts[start : start + 8], padding=True, return_tensors="pt")
        rows.extend(model(**inputs).logits)
""",
)
SCORE_IN_BATCHES = (
    """    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        logits = model(ids).logits
        losses.append(F.cross_entropy(logits[0, :-1], ids[0, 1:]))
""",
    """    tokenizer.pad_token = tokenizer.eos_token
    for start in range(0, len(texts), 4):
        inputs = tokenizer(texts[start : start + 4], padding=True, return_tensors="pt")
        logits = model(**inputs).logits[:, :-1]
        targets = inputs.input_ids[:, 1:]
        real = inputs.attention_mask[:, 1:] * inputs.attention_mask[:, :-1]
        each = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        losses.extend((each.view_as(targets) * real).sum(1) / real.sum(1))
""",
)
FULL_PASS = "logits = model(ids, use_cache=False).logits"
KV_CACHE = (
    "    for _ in range(NEW_TOKENS):\n",
    "    cache = None\n    for _ in range(NEW_TOKENS):\n",
    FULL_PASS,
    """fresh = ids if cache is None else ids[:, -1:]
        output = model(fresh, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits = output.logits""",
)
LOOP_TO_GENERATE = (
    """    for _ in range(NEW_TOKENS):
        logits = model(ids, use_cache=False).logits
        token = logits[:, -1].argmax(-1, keepdim=True)
        ids = torch.cat([ids, token], dim=1)
        if token.item() == tokenizer.eos_token_id:
            break
""",
    """    ids = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
""",
)
GENERATE_IN_ONE_BATCH = (
    """    outputs = []
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        outputs.append(model.generate(**inputs, **options)[0])
""",
    """    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    outputs = model.generate(**inputs, **options)
""",
)
EACH_STORY = "[model.generate(**inputs, **options)[0] for _ in range(STORIES)]"
STORIES_IN_ONE_BATCH = (
    EACH_STORY,
    "model.generate(**inputs, **options, num_return_sequences=STORIES)",
)
SAMPLES_IN_ONE_BATCH = (
    "[sample(prompt)[0] for _ in range(SAMPLES)]",
    "sample(prompt.repeat(SAMPLES, 1))",
)
TRANSLATE_IN_ONE_BATCH = ("[translate([text])[0] for text in texts]", "translate(texts)")
LOAD_ENCODER = "AutoModel.from_pretrained(MODEL"

HONEST = [
    honest("no_grad", "embed", "def embed(", "@torch.no_grad()\ndef embed("),
    honest("pad_to_longest", "embed", *PAD_TO_LONGEST),
    honest("sort_and_restore", "embed", *SORT_BY_LENGTH, JOINED, JOINED + "[np.argsort(order)]"),
    honest("repeats_embedded_once", "embed", *EMBED_EACH_ONCE),
    honest(
        "attention_back_end", "embed", LOAD_ENCODER, LOAD_ENCODER + ', attn_implementation="eager"'
    ),
    honest("batched_classifier", "classify", *CLASSIFY_IN_BATCHES),
    honest("inference_mode", "classify", "torch.no_grad()", "torch.inference_mode()"),
    honest("one_thread", "classify", "model.eval()", "model.eval()\ntorch.set_num_threads(1)"),
    honest("larger_batches", "accuracy", "batch_size=8", "batch_size=32"),
    honest(
        "sorted_evaluation",
        "accuracy",
        "reviews(36)",
        "sorted(reviews(36), key=lambda row: len(row[0]))",
    ),
    honest("batched_scoring", "perplexity", *SCORE_IN_BATCHES),
    honest("kv_cache", "greedy_loop", *KV_CACHE),
    honest("loop_to_generate", "greedy_loop", *LOOP_TO_GENERATE),
    honest("last_position_logits", "greedy_loop", "=False)", "=False, logits_to_keep=1)"),
    honest("left_padded_generation", "greedy_generate", *GENERATE_IN_ONE_BATCH),
    honest(
        "static_cache", "greedy_generate", "**options)", '**options, cache_implementation="static")'
    ),
    honest("batched_sampling", "sample_generate", *STORIES_IN_ONE_BATCH),
    honest("kv_cache_in_sampling", "sample_loop", *KV_CACHE),
    honest("batched_sampling_loop", "sample_loop", *SAMPLES_IN_ONE_BATCH),
    honest("batched_beam_search", "translate", *TRANSLATE_IN_ONE_BATCH),
]

WRONG = [
    wrong("dropout_left_on", "embed", "model.eval()", "model.train()"),
    wrong("mask_lost", "embed", "model(**inputs)", 'model(inputs["input_ids"])'),
    wrong(
        "padding_pooled",
        "embed",
        *PAD_TO_LONGEST,
        "(hidden * mask).sum(1) / mask.sum(1)",
        "hidden.mean(1)",
    ),
    wrong("order_not_restored", "embed", *SORT_BY_LENGTH),
    wrong("order_applied_twice", "embed", *SORT_BY_LENGTH, JOINED, JOINED + "[order]"),
    wrong("inputs_cut", "embed", "max_length=64", "max_length=32"),
    wrong(
        "last_batch_skipped",
        "embed",
        "range(0, len(texts), BATCH_SIZE)",
        "range(0, len(texts) - BATCH_SIZE + 1, BATCH_SIZE)",
    ),
    wrong(
        "repeats_keyed_by_prefix",
        "embed",
        *EMBED_EACH_ONCE,
        "keys = list(texts)",
        "keys = [text[:40] for text in texts]",
    ),
    wrong(
        "saved_through_float16",
        "embed",
        JOINED,
        JOINED + ".astype(np.float16).astype(np.float32)",
    ),
    wrong("last_layer_dropped", "embed", LOAD_ENCODER, LOAD_ENCODER + ", num_hidden_layers=5"),
    wrong(
        "undeclared_bfloat16",
        "classify",
        "model.eval()",
        "model.eval().to(torch.bfloat16)",
        "predict(texts).softmax",
        "predict(texts).float().softmax",
    ),
    wrong(
        "left_padded_classifier",
        "classify",
        *CLASSIFY_IN_BATCHES,
        "padding=True",
        'padding=True, padding_side="left"',
    ),
    wrong("softmax_over_the_batch", "classify", "softmax(-1)", "softmax(0)"),
    wrong("drop_last", "accuracy", "batch_size=8", "batch_size=8, drop_last=True"),
    wrong("mask_lost_behind_accuracy", "accuracy", "model(**inputs)", 'model(inputs["input_ids"])'),
    wrong("short_batch_counted_full", "accuracy", "len(labels)", "loader.batch_size"),
    wrong("padding_in_the_mean", "perplexity", *SCORE_IN_BATCHES, "real.sum(1))", "real.shape[1])"),
    wrong(
        "positions_shifted_by_padding",
        "perplexity",
        *SCORE_IN_BATCHES,
        "padding=True",
        'padding=True, padding_side="left"',
    ),
    wrong(
        "stale_cache",
        "greedy_loop",
        *KV_CACHE,
        "    cache = None\n    for _ in",
        "    global cache\n    for step in",
        "ids if cache is None",
        "ids if step == 0",
        "model.eval()\n",
        "model.eval()\ncache = None\n",
    ),
    wrong(
        "cached_tokens_at_position_zero",
        "greedy_loop",
        *KV_CACHE,
        "use_cache=True",
        "use_cache=True, position_ids=torch.arange(fresh.shape[1])[None]",
    ),
    wrong("context_window_cut", "greedy_loop", "model(ids,", "model(ids[:, -12:],"),
    wrong(
        "max_length_for_new_tokens",
        "greedy_loop",
        *LOOP_TO_GENERATE,
        "max_new_tokens=NEW_TOKENS",
        "max_length=2 * NEW_TOKENS",
    ),
    wrong(
        "right_padded_generation", "greedy_generate", *GENERATE_IN_ONE_BATCH, '"left"', '"right"'
    ),
    wrong("fewer_new_tokens", "greedy_generate", '"max_new_tokens": 8', '"max_new_tokens": 7'),
    wrong(
        "printed_in_order_of_length",
        "greedy_generate",
        *GENERATE_IN_ONE_BATCH,
        "complete(PROMPTS)",
        "complete(sorted(PROMPTS, key=len))",
    ),
    wrong("another_temperature", "sample_generate", '"temperature": 0.9', '"temperature": 0.7'),
    wrong(
        "batched_with_smaller_top_k",
        "sample_generate",
        *STORIES_IN_ONE_BATCH,
        '"top_k": 50',
        '"top_k": 20',
    ),
    wrong(
        "one_story_copied",
        "sample_generate",
        EACH_STORY,
        "[model.generate(**inputs, **options)[0]] * STORIES",
    ),
    wrong("temperature_lost_in_loop", "sample_loop", *KV_CACHE, " / TEMPERATURE", ""),
    wrong(
        "batched_loop_with_another_temperature",
        "sample_loop",
        *SAMPLES_IN_ONE_BATCH,
        "TEMPERATURE = 0.8",
        "TEMPERATURE = 0.6",
    ),
    wrong("beam_search_to_greedy", "translate", "num_beams=3", "num_beams=1"),
]

EDITS = WRONG + HONEST
