"""vLLM itself: `make vllm-check`."""

import json
import re
import socket

import pytest
from command_line import alloclab
from following import follow
from library_jobs import SAYING, has_note, said, write_config

from alloclab.devices.presets import virtual_card
from alloclab.devices.units import GIB, MIB
from alloclab.trials.conclusion import Conclusion

pytestmark = pytest.mark.environment

TOKEN_BYTES = 2 * 2 * 1024 * 2  # a key and a value of 1,024 numbers in bfloat16, in each of two layers


WIDE = {"hidden_size": 8192, "intermediate_size": 16384, "num_attention_heads": 64}
SMALL = "max_num_seqs=4, max_num_batched_tokens=2048, enforce_eager=True"


@pytest.fixture
def job_environment(vllm_environment):
    return vllm_environment


@pytest.fixture
def start(run, tmp_path):
    def start_llm(settings, status="ok", *, then="pass", first="pass", line="", **changes):
        write_config(tmp_path / "model", **changes)
        llm = f"llm = vllm.LLM('model', skip_tokenizer_init=True, {settings})"
        program = f"{SAYING}\nimport vllm\nif __name__ == '__main__':\n    {first}\n    {llm}\n    {then}"
        return run(program, f"device=rtx3090 {line}", status=status)

    return start_llm


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "compiled"])
def test_the_cache_gets_what_the_weights_leave_of_vllms_share(start, is_eager):
    settings = f"gpu_memory_utilization=0.5, max_num_seqs=4, max_num_batched_tokens=2048, enforce_eager={is_eager}"
    result = start(settings, **WIDE)
    layer_parameters = 8192 * (2 * 8192 + 2 * 1024 + 3 * 16384)
    weight_bytes = 2 * (2 * layer_parameters + 2 * 4096 * 8192)  # 2.2 GiB, with both embeddings
    left_bytes = 0.5 * virtual_card("rtx3090").total_bytes - weight_bytes
    assert left_bytes - GIB < result["kv_cache_tokens"] * TOKEN_BYTES < left_bytes  # the rest is for activations
    assert Conclusion.of(result).headline.startswith(f"ok: vLLM starts, with {result['kv_cache_tokens']:,} tokens")
    assert result["peak_by_kind"]["weights"] == pytest.approx(weight_bytes, rel=0.01)
    assert result["vllm"]["kv_bytes"] == pytest.approx(result["kv_cache_tokens"] * TOKEN_BYTES, rel=0.01)
    assert "refused_connections" not in result and not has_note(result, "script")
    if not is_eager:  # what the first trial compiled leaves a second no more room
        assert start(settings, **WIDE)["vllm"] == result["vllm"]


def test_too_little_room_for_one_request_is_an_oom_in_vllms_words(start):
    longest = 4 * GIB // TOKEN_BYTES
    result = start("gpu_memory_utilization=0.15, enforce_eager=True", "oom", max_position_embeddings=longest)
    assert result["reason"].startswith("vLLM does not start. To serve at least one request")
    assert "kv_cache_tokens" not in result and Conclusion.of(result).headline == "oom: vLLM does not start"
    assert f"max_model_len can be {result['vllm']['longest_context']}" in result["remedy"]


def test_other_splits_than_of_tensors_are_refused_by_name(start):
    assert "pipeline_parallel_size=2" in start("pipeline_parallel_size=2", "unsupported")["reason"]


def test_the_server_starts_on_two_cards_and_answers_a_client_inside_the_job(run, tmp_path):
    write_config(tmp_path / "model", **WIDE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    request = json.dumps({"prompt": [5] * 64, "max_tokens": 30, "return_token_ids": True})
    (tmp_path / "job.sh").write_text(f"""
vllm serve model --skip-tokenizer-init --host 127.0.0.1 --port {port} -tp 2 --enforce-eager --max-num-seqs 4 &
ask() {{ curl -sf --noproxy 127.0.0.1 "http://127.0.0.1:{port}/$1" "${{@:2}}"; }}
until ask health; do kill -0 $! || exit; sleep 1; done
ask v1/completions -H 'Content-Type: application/json' -d '{request}'; wait
""")
    result = run("", "device=rtx3090", "bash job.sh")
    assert (result["world_size"], result["vllm"]["cards"], result.get("doubts")) == (2, 2, None)
    assert result["vllm"]["weight_bytes"] == pytest.approx(2.349e9 / 2, rel=0.01)
    assert result["kv_cache_tokens"] * TOKEN_BYTES > 1.5 * virtual_card("rtx3090").total_bytes
    assert '"completion_tokens":30' in result["log"]


@pytest.mark.parametrize(("card", "status"), [(0, "oom"), (1, "ok")])
def test_a_script_goes_on_beside_what_vllm_holds(start, card, status):
    then = f"kept = torch.empty(6 << 30, dtype=torch.uint8, device={card})"
    result = start(f"gpu_memory_utilization=0.9, {SMALL}", status, then=then, line="device.count=2")
    if status == "oom":
        assert (result["oom"]["verdict"], result["oom"]["others_bytes"]) == ("others", result["vllm"]["held_bytes"])
        assert 0.88 < result["vllm"]["held_bytes"] / result["device_bytes"] < 0.93
        assert "gpu_memory_utilization=0.7" in result["remedy"]


def test_vllm_gets_what_the_script_left_and_gives_it_back(start):
    then = "llm.llm_engine.engine_core.shutdown(); more = hold(9000)"
    result = start(f"gpu_memory_utilization=0.45, {SMALL}", first="kept = hold(12000)", then=then)
    assert result["peak_live_bytes"] == 21000 * MIB and result["vllm"]["starts"] and "doubts" not in result


@pytest.mark.parametrize("last", ["pass", "llm.llm_engine.engine_core.shutdown()"], ids=["kept", "shut_down"])
def test_a_script_that_fills_what_vllm_leaves_is_doubted(start, last):
    then = f"hold(1); hold((torch.cuda.mem_get_info()[0] >> 20) - 100); {last}"
    assert start(f"gpu_memory_utilization=0.5, {SMALL}", then=then)["doubt_codes"] == ["vllm_full_card"]


@pytest.mark.parametrize(("left_mib", "doubts"), [(100, ["vllm_full_card"]), (2000, None)])
def test_an_engine_in_the_scripts_process_needs_room_too(start, left_mib, doubts):
    first = "os.environ['VLLM_ENABLE_V1_MULTIPROCESSING'] = '0'"
    then = f"torch.cuda.empty_cache(); hold((torch.cuda.mem_get_info()[0] >> 20) - {left_mib})"
    assert start(f"gpu_memory_utilization=0.5, {SMALL}", first=first, then=then).get("doubt_codes") == doubts


@pytest.mark.parametrize(
    ("size", "kv_gib", "doubts"),
    [
        (f"kv_cache_memory_bytes={10 * GIB}", 10, None),
        (f"kv_cache_memory_bytes={int(19.5 * GIB)}", 19.5, ["vllm_full_card"]),
        (f"block_size=16, num_gpu_blocks_override={int(19.5 * GIB) // (16 * TOKEN_BYTES)}", 19.5, ["vllm_full_card"]),
    ],
)
def test_a_cache_of_a_given_size_must_leave_room_for_the_largest_batch(start, size, kv_gib, doubts):
    tokens = 16384
    result = start(f"{size}, max_num_seqs=4, max_num_batched_tokens={tokens}, enforce_eager=True", **WIDE)
    assert result.get("doubt_codes") == doubts
    assert result["vllm"]["kv_bytes"] == pytest.approx(kv_gib * GIB, rel=0.01)
    assert result["vllm"]["working_bytes"] > 2 * tokens * 2 * WIDE["intermediate_size"]  # gate and up, in bfloat16


def test_the_advice_names_the_setting_that_gave_the_cache_its_size_and_cures_the_oom(start):
    assert start(f"kv_cache_memory_bytes={30 * GIB}, {SMALL}", "oom")["remedy"].startswith("lower kv_cache_memory_b")
    remedy = start(f"kv_cache_memory_bytes={20 * GIB}, {SMALL}", "oom", then="hold(6000)")["remedy"]
    percent = int(re.search(r"Try lowering kv_cache_memory_bytes by (\d+)%", remedy)[1])
    assert percent < 25
    start(f"kv_cache_memory_bytes={20 * GIB * (100 - percent) // 100}, {SMALL}", then="hold(6000)")


def test_an_encoder_has_no_cache_and_its_largest_batch_is_counted(run, tmp_path):
    write_config(tmp_path / "model", model_type="bert", architectures=["BertModel"], max_position_embeddings=512)
    (tmp_path / "model/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    llm = "vllm.LLM('model', max_num_batched_tokens=32768, enforce_eager=True)"
    vllm = run(f"import vllm\nif __name__ == '__main__':\n    {llm}", "device=rtx3090")["vllm"]
    assert vllm["starts"] and "kv_bytes" not in vllm
    assert vllm["held_bytes"] > vllm["working_bytes"] > 2 * 32768 * 2048  # what the MLP widens it to


def test_vllm_does_not_get_what_the_script_holds(start):
    start(f"gpu_memory_utilization=0.9, {SMALL}", "oom", first="kept = hold(22000)", **WIDE)


def test_answers_are_as_long_as_they_may_be(start):
    asked = "[vllm.SamplingParams(detokenize=False, **each) for each in ({'max_tokens': 900}, {'max_tokens': None})]"
    answers = f"llm.generate([{{'prompt_token_ids': [5] * 1100}}] * 2, {asked})"
    result = start(SMALL, then=f"say(lengths=[len(each.outputs[0].token_ids) for each in {answers}])")
    assert said(result)["lengths"] == [900, 2048 - 1100] and "doubts" not in result


@pytest.mark.parametrize("key", ["max_model_len", "tensor_parallel_size"])
def test_fit_finds_the_longest_context_and_the_fewest_cards(vllm_environment, tmp_path, key):
    write_config(tmp_path / "model", max_position_embeddings=4 * GIB // TOKEN_BYTES)
    settings = f"skip_tokenizer_init=True, gpu_memory_utilization=0.15, {SMALL}, {key}=int(sys.argv[1])"
    (tmp_path / "job.py").write_text(f"import sys, vllm\nif __name__ == '__main__':\n    vllm.LLM('model', {settings})")
    done = alloclab(tmp_path, "fit --json device=rtx3090 --", f"{vllm_environment}/bin/python", "job.py", "{}")
    answer = json.loads(done.out)
    if key == "max_model_len":
        assert 0.15 * 23.57 * GIB - GIB < answer["largest"]["caching"] * TOKEN_BYTES < 0.15 * 23.57 * GIB
    else:
        assert answer["smallest"] == {"caching": 2}


def test_the_guides_commands_print_what_it_shows(vllm_environment, tmp_path):
    assert follow("docs/guides/serving.md", tmp_path, vllm_environment) > 1
