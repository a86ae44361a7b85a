"""The rewrites of inference scripts, and the helpers that they copy into a job."""

import copy
import runpy
import textwrap

import pytest
import torch
import transformers
from conftest import JOBS
from torch.utils.flop_counter import FlopCounterMode

from outpace.job.patch import patched
from outpace.patches import inference
from outpace.patches.inference.helpers import preparing
from outpace.patches.inference.helpers.by_length import run_by_length
from outpace.patches.inference.helpers.cache_attention import cache_keys_and_values
from outpace.patches.inference.helpers.cache_projections import cache_projections
from outpace.patches.inference.helpers.folding import fold_batch_norms
from outpace.patches.inference.helpers.generate_together import generate_together
from outpace.patches.inference.helpers.reuse_past import reuse_past_keys_and_values
from outpace.verify.inference.evidence import Caller, Script, Site


def made(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=16))
    elif name == "gpt2":
        config = transformers.GPT2Config(
            **sizes, bos_token_id=7, eos_token_id=7, initializer_range=0.5
        )
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.T5Config(
            **sizes, num_decoder_layers=1, d_ff=16, d_kv=8, decoder_start_token_id=0
        )
        model = transformers.T5ForConditionalGeneration(config)
    return model.eval().requires_grad_(False)


def prompts():
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(8, 30, (1, n), generator=generator) for n in (3, 9, 5, 9, 1, 4, 16)]


def counting(run, calls):
    return lambda *args, **kwargs: calls.append(1) or run(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("bert", lambda tokens: {"output_hidden_states": True}),
        ("bert", lambda tokens: {"return_dict": False}),
        ("gpt2", lambda tokens: {"labels": tokens, "use_cache": False}),
        (
            "t5",
            lambda tokens: {"decoder_input_ids": torch.zeros(1, 16, dtype=int), "use_cache": False},
        ),
    ],
)
def test_calls_in_a_batch_get_their_own_outputs(name, more):
    model = made(name)
    calls = [{"input_ids": tokens, **more(tokens)} for tokens in prompts()]
    batches = []
    found = run_by_length(model, counting(model.forward, batches), calls)
    assert len(batches) == 1
    for call, output in zip(calls, found, strict=True):
        expected = model(**call)
        assert type(output) is type(expected)
        torch.testing.assert_close(output, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_left_padded_call_runs_as_it_is():
    model = made("gpt2")
    call = {"input_ids": prompts()[0], "attention_mask": torch.tensor([[0, 1, 1]])}
    (found,) = run_by_length(model, model.forward, [call])
    assert torch.equal(found.logits, model(**call).logits)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_prompts_in_a_batch_get_their_own_texts(name):
    model = made(name)
    end = int(model.generate(prompts()[0], max_new_tokens=3)[0, -1])
    calls = [{"inputs": tokens, "max_new_tokens": 12, "eos_token_id": end} for tokens in prompts()]
    batches = []
    found = generate_together(model, counting(model.generate, batches), calls)
    assert len(batches) == 1
    assert [text.tolist() for text in found] == [model.generate(**c).tolist() for c in calls]


@pytest.mark.parametrize("cache", [cache_keys_and_values, cache_projections])
def test_a_cache_gives_the_same_texts_for_less_work(cache):
    job = runpy.run_path(JOBS / "sample.py")
    model = job["Decoder"]().eval()

    def sampled():
        torch.manual_seed(1)
        with FlopCounterMode(display=False) as counter:
            texts = [job["generate"](model, rows) for rows in (1, 2, 2)]
        return texts, counter.get_total_flops()

    texts, flops = sampled()
    cache(model)
    cached_texts, cached_flops = sampled()
    assert cached_texts == texts
    assert cached_flops < flops / 2


def test_a_transformers_model_reuses_its_past():
    model = made("gpt2")
    tokens = prompts()[-1]
    inputs = [tokens[:, :3], tokens[:, :4], tokens[:, :5], tokens[:, 1:7]]
    expected = [model(each).logits[:, -1] for each in inputs]
    reuse_past_keys_and_values(model)
    found = [model(each).logits for each in inputs]
    assert [logits.shape[1] for logits in found] == [3, 1, 1, 6]
    torch.testing.assert_close([logits[:, -1] for logits in found], expected, atol=1e-4, rtol=0)


def test_only_a_batch_norm_straight_after_its_own_convolution_is_folded():
    nn = torch.nn
    shared = nn.Conv2d(4, 4, 1)
    norms = [nn.BatchNorm2d(4) for _ in range(3)]
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, bias=False), norms[0], nn.ReLU(), norms[1], shared, norms[2], shared)
    )
    images = torch.randn(5, 3, 8, 8)
    other = copy.deepcopy(model).eval()
    model(images)
    expected = model.eval()(images)
    fold_batch_norms(model)
    with torch.inference_mode():
        torch.testing.assert_close(model(images), expected)
    torch.testing.assert_close(model(images), expected)
    assert [norm(expected) is expected for norm in norms] == [True, False, False]
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(model(images), other(images))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch lacks oneDNN")
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_onednn_gives_the_same_outputs_and_leaves_gradients_to_torch(name):
    model = made(name)
    tokens = prompts()[1]
    expected = model(tokens)[0]
    preparing.multiply_with_onednn(model)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(model(tokens)[0], expected)
    operators = {event.name for event in profile.events()}
    assert "mkldnn::_linear_pointwise" in operators and "aten::addmm" not in operators
    model.requires_grad_(True)(tokens)[0].sum().backward()
    assert all(w.grad is not None for n, w in model.named_parameters() if "pooler" not in n)


def test_bfloat16_outputs_come_back_as_float32():
    model = made("gpt2")
    expected = model(prompts()[1]).logits
    preparing.compute_in_bfloat16(model)
    found = model(prompts()[1]).logits
    assert not torch.equal(found, expected)
    torch.testing.assert_close(found, expected, atol=0.5, rtol=0)


def offered(body, **site):
    """Return the patched script by rewrite. Lines that end in `# call` are the callers."""
    text = textwrap.dedent(body)
    numbers = [n for n, line in enumerate(text.splitlines(), 1) if line.endswith("# call")]
    fields = {"method": "forward", "calls": 100, "rows": 100, "seconds": 10.0, **site}
    callers = [Caller(location=f"a.py:{n} <module>", model="model", invocations=1) for n in numbers]
    script = Script(seconds=20, sites=[Site(callers=[caller], **fields) for caller in callers])
    missing = []
    patches = inference.find({"a.py": text}, script, missing)
    assert not missing
    return text, {patch.name: patched({"a.py": text}, [patch])["a.py"] for patch in patches}


def outcome(text, capsys):
    model = made("bert")
    calls = []
    model.embeddings.register_forward_hook(lambda *_: calls.append(1))
    names = {"model": model, "items": prompts() * 3, "results": [], "torch": torch}
    exec(text, names)
    assert "forward" not in vars(model)
    return names["results"], capsys.readouterr().out, len(calls)


@pytest.mark.parametrize(
    "body",
    [
        """
        for number, tokens in enumerate(iter(items)):
            print(number)
            if number % 5 == 0:
                continue
            masked = tokens.clone()
            masked[0, 0] = 4
            with torch.no_grad():
                output = model(masked)  # call
            results.append(output.pooler_output)
        """,
        """
        results = [model(tokens)[0] for tokens in items]  # call
        """,
        """
        def score(tokens):
            print("scoring")
            return model(input_ids=tokens)[0].sum(1)
        total = 0
        for tokens in items:
            for cut in (1, 2):
                first = score(tokens[:, :cut])  # call
                total += 1
                results.append(first)
            try:
                results.append(score(tokens + 0))  # call
            except KeyError:
                pass
            if total > 35:
                break
        """,
    ],
)
def test_a_batched_loop_does_what_it_did_in_fewer_calls(body, capsys):
    text, patches = offered(body)
    results, printed, calls = outcome(text, capsys)
    new_results, new_printed, new_calls = outcome(patches["batch_loop"], capsys)
    torch.testing.assert_close(new_results, results)
    assert new_printed == printed
    assert new_calls <= calls / 4


def test_a_bad_record_fails_a_batched_loop_where_it_failed_before(capsys):
    body = """
        def read():
            yield from [*items[:3], torch.full((1, 4), 999), *items[3:6]]
            raise ValueError
        try:
            for tokens in read():
                try:
                    results.append(model(tokens)[0])  # call
                except IndexError:
                    print("skipped after", len(results))
        except ValueError:
            print("corrupt after", len(results))
        """
    text, patches = offered(body)
    results, printed, _ = outcome(patches["batch_loop"], capsys)
    assert printed == "skipped after 3\ncorrupt after 6\n"
    torch.testing.assert_close(results, outcome(text, capsys)[0])


@pytest.mark.parametrize(
    "body",
    [
        "for item in items:\n    state = model(state)  # call\n",
        "for item in items:\n    at += 1\n    model(items[at])  # call\n",
        "for item in items:\n    seen.append(item)\n    model(torch.cat(seen))  # call\n",
        "for model in models:\n    model(tokens)  # call\n",
    ],
)
def test_a_loop_whose_calls_depend_on_earlier_ones_is_not_batched(body):
    assert "batch_loop" not in offered(body)[1]


@pytest.mark.parametrize(
    ("body", "applies"),
    [
        ("x = model(ids).logits[:, -1]  # call\n", True),
        ("out = model(ids)  # call\nx = out.logits[0, -1, :]\n", True),
        ("out = model(ids)  # call\nx = out.logits[:, -1]\ny = out.logits.sum()\n", False),
        ("x = model(ids).logits[-1]  # call\n", False),
    ],
)
def test_logits_are_left_out_only_where_nothing_reads_them(body, applies):
    patches = offered(body, accepts=["logits_to_keep"])[1]
    assert ("logits_to_keep=1" in patches.get("last_logits", "")) == applies


def test_a_model_is_prepared_before_its_loop():
    body = "for item in items:\r\n\tmodel(item)  # call\r\n"
    assert (
        "drop_gradients(model)\r\nfor item" in offered(body, has_gradients=True)[1]["no_gradients"]
    )
