"""Other layouts of checkpoints: 4 bits from compressed-tensors, AWQ and GPTQ, and models with a vision tower."""

import copy
import json

import pytest
import rig
import tiny
import torch
from safetensors.torch import load_file, save_file

from alloclab.runtime import Engine, Settings, UnsupportedModel, load_model

IDS = list(range(3, 24))
MULTIPLE_OF_32 = {"intermediate_size": 96}


def assert_same_logits(folder, theirs, schedule="layerwise", **loading):
    with rig.computing():
        engine = Engine(
            load_model(folder, device=rig.device, dtype=torch.float32, **loading), Settings(schedule, 8), 30
        )
        logits = torch.stack((engine.prefill(IDS[:-1]).cpu(), engine.decode(IDS[-1]).cpu()))
    with torch.no_grad():
        torch.testing.assert_close(logits, theirs(torch.tensor([IDS])).logits[0, -2:], atol=1e-4, rtol=0)


def take_tensors(folder):
    tensors = {name: each.clone() for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    return tensors


def save_in_4_bits(name, folder, **weights):
    """The library packs the weights and writes their config. Returns transformers' model of what it unpacks."""
    from compressed_tensors.compressors import PackedQuantizationCompressor as Packer
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams
    from transformers import AutoModelForCausalLM

    tiny.save(name, folder, **MULTIPLE_OF_32)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, **weights))
    unpacked = take_tensors(folder)
    packed = dict(unpacked)
    for key, weight in list(unpacked.items()):
        if ".layers." in key and weight.dim() == 2 and not key.endswith("gate.weight"):
            groups = weight.unflatten(1, (-1, weights.get("group_size", weight.shape[1])))
            scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
            parts = Packer.compress(
                {"weight": packed.pop(key), "weight_scale": scale, "weight_zero_point": zero}, scheme
            )
            packed |= {key.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
            unpacked[key] = Packer.decompress(parts, scheme)["weight"]
    save_file(unpacked, folder / "model.safetensors")
    theirs = copy.deepcopy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    (folder / "model.safetensors").unlink()
    save_file(packed, folder / "model.safetensors")
    settings = QuantizationConfig(
        config_groups={"group_0": scheme},
        format="pack-quantized",
        quantization_status="compressed",
        ignore=["lm_head", "re:.*gate$"],
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings.model_dump(mode="json")}))
    return theirs


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("llama3", {"strategy": "group", "group_size": 32}),
        ("qwen2", {"strategy": "group", "group_size": 16, "symmetric": False}),
        ("gemma3", {"strategy": "channel"}),
        ("qwen3_moe", {"strategy": "channel", "symmetric": False}),
    ],
)
def test_4_bits_give_the_logits_of_the_librarys_own_unpacking(tmp_path, name, weights):
    theirs = save_in_4_bits(name, tmp_path, **weights)
    assert_same_logits(tmp_path, theirs)
    with pytest.warns(UserWarning, match="int8 is ignored: the checkpoint is int4"):
        assert_same_logits(tmp_path, theirs, num_gpu_layers=1, weight_format="int8")


def test_a_4_bit_checkpoint_must_hold_what_its_config_says(tmp_path):
    save_in_4_bits("llama3", tmp_path, strategy="group", group_size=32)
    config = (tmp_path / "config.json").read_text()
    for old, new, said in (
        ('"group_size": 32', '"group_size": 16', "weight_scale: stored as"),
        ('"symmetric": true', '"symmetric": false', "no tensor .*weight_zero_point"),
        ('"quantization_config"', '"unread"', "no tensor .*q_proj.weight"),
    ):
        (tmp_path / "config.json").write_text(config.replace(old, new))
        with pytest.raises(UnsupportedModel, match=said):
            load_model(tmp_path, device=rig.device)


def words_of(codes, places=range(8)):
    """[rows, 8 * n] -> int32 [rows, n], where a word holds the codes with these indices, from its lowest bits up."""
    return sum(codes[:, index::8].long() << 4 * place for place, index in enumerate(places)).int().contiguous()


def save_as_awq_or_gptq(name, folder, settings):
    """Codes, scales and zeros are random. Returns transformers' model of the numbers that they stand for."""
    theirs, tensors = tiny.save(name, folder, **MULTIPLE_OF_32), {}
    for key, weight in take_tensors(folder).items():
        if ".layers." not in key or weight.dim() < 2 or key.endswith("gate.weight"):
            tensors[key] = weight
            continue
        (outputs, inputs), module = weight.shape, key.removesuffix(".weight")
        size = inputs if settings["group_size"] == -1 else settings["group_size"]
        groups = torch.arange(inputs) // size
        if settings.get("desc_act"):  # weights that share their inputs share their order
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        codes, scales = torch.randint(16, (inputs, outputs)), (0.01 + 0.02 * torch.rand(inputs // size, outputs)).half()
        zeros = torch.full_like(scales, 8).long() if settings.get("sym") else torch.randint(5, 11, scales.shape)
        theirs.get_parameter(key).data = ((codes - zeros[groups]) * scales.float()[groups]).T
        if settings["quant_method"] == "awq":
            places = 0, 2, 4, 6, 1, 3, 5, 7
            parts = {"qweight": words_of(codes, places), "qzeros": words_of(zeros, places)}
        else:
            less = settings.get("checkpoint_format") != "gptq_v2"
            parts = {"qweight": words_of(codes.T).T.contiguous(), "qzeros": words_of(zeros - int(less))}
            parts |= {"g_idx": groups.int(), "bias": torch.zeros(outputs).half()}
        tensors |= {f"{module}.{part}": each for part, each in (parts | {"scales": scales}).items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"bits": 4} | settings}))
    return theirs


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3", {"quant_method": "awq", "group_size": 32, "version": "gemm", "zero_point": True}),
        ("qwen3", {"quant_method": "gptq", "group_size": 32, "sym": True}),
        ("llama3", {"quant_method": "gptq", "group_size": 16, "sym": False, "desc_act": True}),
        ("mistral", {"quant_method": "gptq", "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"}),
    ],
)
def test_awq_and_gptq_give_the_logits_of_the_numbers_that_they_stand_for(tmp_path, name, settings):
    theirs = save_as_awq_or_gptq(name, tmp_path, settings)
    assert_same_logits(tmp_path, theirs)
    assert_same_logits(tmp_path, theirs, num_gpu_layers=1)


def test_a_gptq_checkpoint_that_would_be_misread_is_refused(tmp_path):
    save_as_awq_or_gptq("llama3", tmp_path, {"quant_method": "gptq", "group_size": 16, "desc_act": True})
    config, tensors = (tmp_path / "config.json").read_text(), take_tensors(tmp_path)
    keys = "model.layers.0.self_attn.k_proj"
    for changes, desc_act, said in (
        ({}, "false", "does not explain, such as .*g_idx"),
        ({f"{keys}.g_idx": tensors[f"{keys}.g_idx"].flip(0)}, "true", "k_proj.g_idx .* differ"),
        ({f"{keys}.g_idx": tensors[f"{keys}.g_idx"] * 0}, "true", "not all of group_size"),
        ({f"{keys}.bias": tensors[f"{keys}.bias"] + 1}, "true", "does not explain, such as .*bias"),
    ):
        save_file(tensors | changes, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(config.replace('"desc_act": true', f'"desc_act": {desc_act}'))
        with pytest.raises(UnsupportedModel, match=said):
            load_model(tmp_path, device=rig.device)


@pytest.mark.parametrize(("family", "text"), [("mistral3", "mistral"), ("llava", "llama3"), ("qwen3_5", "qwen3_5")])
@pytest.mark.parametrize("tied", [True, False])
def test_the_text_model_of_other_multimodal_checkpoints(tmp_path, family, text, tied):
    from transformers import AutoConfig, AutoModelForImageTextToText

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_heads": 2, "image_size": 28}
    parts = {"text_config": tiny.config_of(text), "vision_config": vision}
    theirs = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, tie_word_embeddings=tied, **parts))
    theirs.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, theirs.eval(), "streaming")
    assert_same_logits(tmp_path, theirs, "streaming", num_gpu_layers=0)


@pytest.mark.parametrize("original_format", [True, False])
def test_gemmas_text_model_loads_from_a_multimodal_checkpoint(tmp_path, original_format):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = copy.deepcopy(tiny.BASE | tiny.MODELS["gemma3"])
    config = Gemma3Config(text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4)
    theirs = Gemma3ForConditionalGeneration(config).eval()
    theirs.save_pretrained(tmp_path, save_original_format=original_format)
    assert_same_logits(tmp_path, theirs)
