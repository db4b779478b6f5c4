"""The first and the last release of transformers 4 that alloclab adapts. The other tests run transformers 5."""

import pytest
from library_jobs import (
    LLAMA_EMBEDDING,
    LLAMA_MATRICES,
    LLAMA_PARAMETERS,
    LOADING,
    SAYING,
    has_note,
    said,
    write_config,
)

from alloclab.devices.units import GIB, MIB

pytestmark = pytest.mark.integration


@pytest.fixture(params=["transformers-4.44", "transformers-4.57"])
def layer(request):
    return request.param


CHECKPOINTS = f"""{LOADING}
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

def compare(name, **settings):
    def load(folder):
        model = AutoModelForCausalLM.from_pretrained(folder, **settings)
        return model if "device_map" in settings else model.cuda()
    return [memory_of(lambda: load(folder)) for folder in (name, name + "_bare")]

for name, is_tied in (("untied", False), ("tied", True)):
    config = AutoConfig.from_pretrained("model", tie_word_embeddings=is_tied)
    AutoModelForCausalLM.from_config(config, torch_dtype=torch.bfloat16).save_pretrained(name, max_shard_size="30MB")
    without_weights(name)
four_bits = dict(device_map="auto", torch_dtype="auto", quantization_config=BitsAndBytesConfig(load_in_4bit=True))
AutoModelForCausalLM.from_pretrained("untied", **four_bits)  # the first leaves a table on the card
say(
    release=transformers.__version__,
    moved=compare("untied"),
    on_the_card=compare("untied", device_map="cuda", torch_dtype="auto"),
    tied=compare("tied", device_map="auto", torch_dtype=torch.float16),
    four_bits=compare("untied", **four_bits),
)
"""


def test_a_config_alone_gives_the_memory_of_its_checkpoint(run, layer, tmp_path):
    write_config(tmp_path / "model")
    result = run(CHECKPOINTS)
    facts = said(result)
    assert f"transformers-{facts['release']}".startswith(layer)
    expected_bytes = {
        "moved": 4 * LLAMA_PARAMETERS,  # transformers 4 loads float32 unless it is told otherwise
        "on_the_card": 2 * LLAMA_PARAMETERS,
        "tied": 2 * (LLAMA_PARAMETERS - LLAMA_EMBEDDING),
        "four_bits": 2 * 2 * LLAMA_EMBEDDING + LLAMA_MATRICES * (1 / 2 + 4 / 64),  # 64 weights share a float32 scale
    }
    for case, size_bytes in expected_bytes.items():
        from_checkpoint, from_config = facts[case]
        assert from_config == from_checkpoint, case
        assert from_config[0] == pytest.approx(size_bytes, rel=0.01), case
    assert has_note(result, "untied_bare are not on this machine")


def test_no_weights_come_from_the_hub_or_land_in_its_cache(run, tmp_path):
    result = run("""
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", cache_dir="hub", torch_dtype="auto").cuda()
""")
    assert result["peak_live_bytes"] == pytest.approx(2 * 134_515_008, rel=0.02)
    assert has_note(result, "were not downloaded")
    landed = [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]
    assert "config.json" in {path.name for path in landed}
    assert max(path.stat().st_size for path in landed) < MIB


def test_a_model_that_device_map_leaves_on_the_host_is_no_plain_fit(run, tmp_path):
    write_config(tmp_path / "model", hidden_size=8192, intermediate_size=1 << 17, num_hidden_layers=8)  # 52 GiB
    program = (
        "import transformers\ntransformers.AutoModel.from_pretrained('model', device_map='auto', torch_dtype='auto')"
    )
    result = run(program, "device=rtx3090")
    assert result["doubt_codes"] == ["offloaded_model"]
    assert result["peak_host_bytes"] < 2 * GIB < result["peak_live_bytes"]


TRAINER = f"""{SAYING}
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
model = AutoModelForCausalLM.from_pretrained("model")
tokens = [torch.ones(2048 if index == 700 else 16, dtype=torch.long) for index in range(1000)]
rows = [dict(input_ids=each, labels=each) for each in tokens]
arguments = TrainingArguments(
    "out", per_device_train_batch_size=1, eval_strategy="steps", eval_steps=900, report_to=[], save_only_model=True,
    bf16="by_hand" in sys.argv, gradient_checkpointing="by_hand" in sys.argv,
    gradient_checkpointing_kwargs=dict(use_reentrant=False),
)
if "by_hand" in sys.argv:
    rows = [rows[700]] * 2
    arguments.num_train_epochs = 1
Trainer(model, arguments, train_dataset=rows, eval_dataset=[dict(input_ids=tokens[0], labels=tokens[0])]).train()
"""


def test_a_leaping_trainer_under_levers_peaks_as_with_its_own_arguments_on_its_largest_batch(run, tmp_path):
    write_config(tmp_path / "model")
    by_levers = run(TRAINER, "levers=checkpointing+autocast")
    by_hand = run(TRAINER, "steps=null", "python job.py by_hand")
    assert set(by_levers["seen"]) == {"largest_batch", "evaluation", "save", "end"} and by_levers["steps"] < 100
    assert by_levers["peak_live_bytes"] == pytest.approx(by_hand["peak_live_bytes"], rel=0.01)
