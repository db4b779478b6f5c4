"""Nothing in a model's config that changes its memory is dropped in silence."""

import json

import pytest
from tiny import BASE

from alloclab.trials.errors import BadInput

AWQ, FP8 = {"quant_method": "awq", "bits": 4, "group_size": 8}, {"quant_method": "fp8"}
pytestmark = pytest.mark.parametrize("workload", ["inference", "transformers"])


@pytest.fixture
def notes_of(plan_of, tmp_path, workload):
    def resolve(config, line="model.weights=random"):
        (folder := tmp_path / "model").mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(BASE | config))
        (trial,) = plan_of(f"workload={workload} device=rtx3090 model=hf model.name={folder} {line}").trials
        return "\n".join(trial.spec.notes)

    return resolve


def test_a_quantized_model_is_refused_by_name(notes_of, plan_of, tmp_path, workload):
    for config, field in (
        ({"quantization_config": FP8}, "quantization_config"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": FP8}}, "text_config.quantization_config"),
        ({"compression_config": FP8}, "compression_config"),
    ):
        named = field.removeprefix("text_config.") if workload == "inference" else field  # it reads that part alone
        with pytest.raises(BadInput, match=f"{named} is not supported"):
            notes_of(config)
    with pytest.raises(BadInput, match="quantization_config is not supported"):
        notes_of({"quantization_config": FP8}, "model.weights=pretrained")
    with pytest.raises(BadInput, match="quantization_config is not supported"):
        plan_of(f"workload={workload} device=rtx3090 model.config.quantization_config.bits=4")
    (tmp_path / "model/hf_quant_config.json").write_text("{}")
    with pytest.raises(BadInput, match=r"hf_quant_config\.json is not supported"):
        notes_of({})


def test_a_refusal_names_a_route_only_if_that_takes_the_model(notes_of, tmp_path, workload):
    for config, route in (
        ({"quantization_config": FP8}, "vllm serve"),
        ({"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}, "vllm serve"),
        ({"model_type": "phi3", "quantization_config": AWQ}, "vllm serve"),
        ({"quantization_config": {"quant_method": "hqq"}}, "knows no way"),
        ({"quantization_config": AWQ | {"version": "gemv"}}, "knows no way"),
    ):
        with pytest.raises(BadInput, match=route) as refusal:
            notes_of(config)
        assert "Use workload" not in str(refusal.value)
    (tmp_path / "model/quantize_config.json").write_text("{}")  # which says nothing that the config does not
    if workload == "inference":
        assert notes_of({"quantization_config": AWQ}) == ""
    else:
        with pytest.raises(BadInput, match="Use workload=inference"):
            notes_of({"quantization_config": AWQ})


def test_only_transformers_takes_bitsandbytes(notes_of, workload):
    four_bits = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    if workload == "inference":
        with pytest.raises(BadInput, match=r"not supported with bitsandbytes.*Use workload=transformers"):
            notes_of(four_bits)
        return
    assert notes_of(four_bits) == ""
    with pytest.raises(BadInput, match="one of load_in_4bit and load_in_8bit"):
        notes_of({"quantization_config": {"quant_method": "bitsandbytes"}})
    with pytest.raises(BadInput, match="only on a real card"):
        notes_of(four_bits, "model.weights=pretrained")


def test_an_override_of_a_config_file_is_refused(notes_of):
    with pytest.raises(BadInput, match="num_hidden_layers would have no effect"):
        notes_of({}, "model=llama3_8b model.config.num_hidden_layers=4")


def test_fields_that_are_not_followed_are_noted(notes_of, tmp_path, workload):
    assert notes_of({"torch_dtype": "float16", "use_cache": True, "quantization_config": None}) == ""
    assert "dtype=float32 measures" in notes_of({"torch_dtype": "float32"})
    notes = notes_of({"dtype": "float32"}, "model.weights=random dtype=bfloat16 runtime.offload_weights=true")
    assert "float32" not in notes
    assert ("ignores runtime.offload_weights" in notes) == (workload == "transformers")
    (tmp_path / "model/generation_config.json").write_text('{"num_beams": 4}')
    notes = notes_of({"use_cache": False, "auto_map": {"AutoModel": "own.Model"}})
    assert "num_beams=4, use_cache=False is not followed" in notes
    assert "auto_map" in notes
