"""What a server's command and its help say: its settings, its formats and its caches."""

import pytest
from conftest import run_in_a_trial

from outpace.job import server_settings, servers, variant
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.kinds import Serving
from outpace.job.layout import Layout
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.run.isolation import environment

LLAMA = "llama-server -m m.gguf"


def facts_of(folder, command):
    return Facts(Layout.of(folder, Command.from_text(command)), Description())


def settings_of(folder, command, usage="", **wanted):
    return server_settings.settings(
        facts_of(folder, command), usage, Serving(requests="r", **wanted)
    )


@pytest.mark.parametrize(
    ("command", "choice", "expected"),
    [
        (
            "transformers serve m",
            {"continuous_batching": True},
            "transformers serve m --continuous-batching --cb-num-blocks 128",
        ),
        (
            "vllm serve m --enforce-eager",
            {"enforce_eager": False, "max_num_seqs": 256},
            "vllm serve m --max-num-seqs 256",
        ),
        (
            "python -m sglang.launch_server --disable-decode-cuda-graph",
            {"disable_decode_cuda_graph": False},
            "python -m sglang.launch_server",
        ),
        ("llama-server --flash-attn off", {"flash_attn": "auto"}, "llama-server --flash-attn auto"),
        (LLAMA, {"parallel": 8}, f"{LLAMA} --parallel 8 --kv-unified"),
        (f"{LLAMA} -np 1 -c 4096", {"parallel": 8}, f"{LLAMA} -np 8 -c 4096 --kv-unified"),
        (f"{LLAMA} -kvu -np 1", {"parallel": 2}, f"{LLAMA} -kvu -np 2"),
        (
            "llama-server -ub 64 -fa off -m m.gguf -nocb -ctk f16",
            {
                "ubatch_size": 512,
                "flash_attn": "auto",
                "no_cont_batching": False,
                "cache_type_k": "q8_0",
            },
            "llama-server -ub 512 -fa auto -m m.gguf -ctk q8_0",
        ),
    ],
)
def test_a_setting_is_changed_under_the_spelling_that_the_command_uses(
    tmp_path, command, choice, expected
):
    settings = settings_of(tmp_path, command)
    assert all(value in settings[name].values for name, value in choice.items())
    job = Job(command=command, settings=settings)
    assert variant.build(tmp_path, job, choice).command.text() == expected


@pytest.mark.parametrize(
    ("command", "users", "current", "values"),
    [
        (LLAMA, 12, 4, [12, 8, 2]),
        (f"{LLAMA} -np -1", 8, 4, [8, 2]),
        (f"LLAMA_ARG_N_PARALLEL=2 {LLAMA}", 8, 2, [8, 4]),
        (f"{LLAMA} -np 8 -no-kvu", 32, 8, [4, 2]),
    ],
)
def test_slots_stay_within_the_users_and_never_shorten_the_context(
    tmp_path, command, users, current, values
):
    slots = settings_of(tmp_path, command, concurrency=users)["parallel"]
    assert (slots.current, slots.values) == (current, values)


def test_only_flags_and_choices_that_the_help_lists_are_offered(tmp_path):
    usage = "--port PORT\n--spec-type none,ngram-mod\n--threads-http N\n--parallel-tool-calls"
    settings = settings_of(tmp_path, f"{LLAMA} -t 999", usage)
    assert {name: setting.values for name, setting in settings.items()} == {
        "spec_type": ["ngram-mod"]
    }
    usage = "--port P\n--kv-cache-dtype {auto,fp8_e5m2}\n--performance-mode {balanced,throughput}"
    settings = settings_of(tmp_path, "vllm serve m", usage)
    assert {name: setting.values for name, setting in settings.items()} == {
        "performance_mode": ["throughput"]
    }
    assert server_settings.help_flag(facts_of(tmp_path, "vllm serve m")) == "--help=all"
    assert list(settings_of(tmp_path, "transformers serve m", "--port --continuous-bat…")) == [
        "continuous_batching"
    ]


@pytest.mark.parametrize(
    ("command", "name", "added"),
    [
        (LLAMA, "spec_draft_model", "--spec-draft-model small"),
        (
            "vllm serve m",
            "speculative_config",
            """--speculative-config '{"model": "small", "num_speculative_tokens": 4}'""",
        ),
        (
            "sglang serve",
            "speculative_draft_model_path",
            "--speculative-draft-model-path small --speculative-algorithm STANDALONE",
        ),
    ],
)
def test_a_draft_model_is_tried_only_if_the_user_names_one(tmp_path, command, name, added):
    assert "draft" not in str([each.values for each in settings_of(tmp_path, command).values()])
    job = Job(command=command, settings=settings_of(tmp_path, command, draft_model="small"))
    choice = {name: job.settings[name].values[-1]}
    assert variant.build(tmp_path, job, choice).command.text() == f"{command} {added}"


def test_a_draft_model_in_the_command_has_its_length_searched(tmp_path):
    assert "spec_draft_n_max" not in settings_of(tmp_path, LLAMA)
    settings = settings_of(tmp_path, f"{LLAMA} -md small.gguf")
    assert settings["spec_draft_n_max"].values == [8, 4] and "spec_type" not in settings


@pytest.mark.parametrize(
    ("ours", "theirs", "bits", "differ"),
    [
        ("-m a.gguf -ctk q8_0", "-m a.gguf --cache-type-k q8_0", [None, None], False),
        ("-m a.gguf", "-m a.gguf -ctv f16", [None, None], False),
        ("-m a.gguf", "-m a.gguf -ctv q4_0", [None, None], True),
        ("-m a.gguf", "-m b.gguf", [16.0, 8.51], True),
        ("-m a-Q8_0.gguf", "-m copy.gguf", [8.51, 8.51], False),
        ("-m a-f16.gguf", "-m a-BF16.gguf", [16.0, 16.0], True),
        ("-hf o/a:Q4_K_M", "-hf o/a:Q4_K_S", [None, None], True),
        ("-m a.Q8_0.gguf", "-m a.Q8_0.gguf -md b.Q4_0.gguf", [8.51, 8.51], False),
    ],
)
def test_other_quantisation_is_another_number_format(tmp_path, ours, theirs, bits, differ):
    sides = tuple(Variant(Command.from_text(f"llama-server {words}")) for words in (ours, theirs))
    before, after = servers.formats_of_both(tmp_path, sides, bits)
    assert (before != after) == differ


@pytest.mark.parametrize(("bits", "may_change"), [(8.51, True), (16.0, False), (None, False)])
def test_only_quantised_weights_let_a_batch_change_the_format(bits, may_change):
    assert bool(servers.formats_by_batch(bits)) == may_change


def test_a_cache_type_in_a_variable_is_a_number_format(tmp_path):
    side = Variant(Command.from_text(f"LLAMA_ARG_CACHE_TYPE_K=q4_0 {LLAMA}"))
    assert servers.formats(tmp_path, side) == ["--cache-type-k q4_0"]


def test_the_engines_caches_are_writable_and_kept_though_none_existed(
    project, tmp_path, monkeypatch, isolation
):
    home = tmp_path / "user"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    caches = [".cache/vllm", ".cache/sglang", ".cache/flashinfer", ".cache/llama.cpp", ".deep_gemm"]
    script = "; ".join(
        f"mkdir -p ~/{name}/jit; touch ~/{name}/jit/k" for name in [*caches, ".cache/other"]
    )
    run_in_a_trial(project, isolation, "sh", "-c", script)
    kept = {str(path.parents[1].relative_to(home)) for path in home.rglob("k")}
    assert kept == set(caches)


def test_an_engines_cache_follows_its_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    moved = {"SGLANG_CACHE_DIR": f"{tmp_path}/s", "FLASHINFER_WORKSPACE_BASE": f"{tmp_path}/f"}
    found = environment.caches(environment.inherited(moved), [])
    assert {tmp_path / "s", tmp_path / "f/.cache/flashinfer"} <= set(found)
    assert not (tmp_path / ".cache/sglang").exists()
