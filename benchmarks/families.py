"""Every causal language model of transformers, shrunk, under our runtime: it must match, or be refused. On the CPU.

python benchmarks/families.py [MODEL_TYPE ...]
"""

from __future__ import annotations

import collections
import sys
import tempfile
import textwrap
import warnings
from typing import Any

import torch
import transformers
from scale import sized
from tables import show
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from alloclab.runtime import Engine, Settings, UnsupportedModel, load_model, offloaded_cache

_SMALL = {
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim mamba_d_ssm lru_width",
    48: "intermediate_size ffn_dim n_inner moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size ffn_hidden_size "
    "moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank v_head_dim kv_channels attention_chunk_size "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size",
    9: "sliding_window",
    8: "qk_rope_head_dim qk_nope_head_dim mamba_d_state state_size ssm_state_size",
    4: "num_hidden_layers n_layer num_layers num_attention_heads n_head n_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads attn_layer_period",
    1: "n_group topk_group first_k_dense_replace n_groups attn_layer_offset eos_token_id bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
    211: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
_SIZES = {key: size for size, keys in _SMALL.items() for key in keys.split()}
_BY_FAMILY = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 8},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16, "layer_types": ["mamba", "attention"] * 2},
    "longcat_flash": {"num_hidden_layers": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}
_MOST_PARAMETERS = 30_000_000
_SETTINGS = Settings("streaming", chunk=7, num_kv_buffers=2, num_gpu_blocks=1, block_size=4, slot_tokens=12)


def shrunk(family: str) -> Any:
    """Only the fields that are named above are given, so that those which follow from them are worked out anew."""
    usual = AutoConfig.for_model(family)
    if usual.sub_configs:
        raise ValueError("its text model is a family of its own")
    fields = {key: _SIZES[key] for key in usual.to_dict() if key in _SIZES}
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4, "head_dim": 8}
    config = AutoConfig.for_model(family, initializer_range=0.1, **fields | _BY_FAMILY.get(family, {}))
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.dim() == 1 or not weight.any():  # ones and zeros would hide mistakes
            weight += 0.1 * torch.randn_like(weight)
    return model


def largest_difference(model: Any, ids: torch.Tensor, expected: torch.Tensor) -> float:
    """Through an engine with its weights on the host, and through the model itself with our cache."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ours = load_model(folder, device="cpu", dtype=torch.float32, num_gpu_layers=1, num_gpu_experts=1)
    engine = Engine(ours, _SETTINGS, len(ids))
    found = [engine.prefill(ids[:30]), engine.decode(int(ids[30])), engine.append(ids[31:])]
    cache = offloaded_cache(model, _SETTINGS, len(ids))
    for stop in (30, 31, len(ids)):
        given = {"attention_mask": torch.ones(1, stop), "output_logits": True, "return_dict_in_generate": True}
        found.append(model.generate(ids[None, :stop], past_key_values=cache, max_new_tokens=1, **given).logits[0][0])
    return (torch.stack(found) - expected[[29, 30, -1] * 2]).abs().max().item()


def outcome_of(family: str) -> tuple[str, str]:
    ids = torch.randint(2, 200, (50,), generator=torch.Generator().manual_seed(0))
    try:
        model = shrunk(family)
        expected = model(ids[None], use_cache=False).logits[0]
    except Exception as error:
        return "could not be shrunk", repr(error)
    try:
        difference = largest_difference(model, ids, expected)
    except UnsupportedModel as error:
        return "refused", str(error).partition(" model: ")[2] or str(error)
    except Exception as error:
        return "FAILED", repr(error)
    return "matches" if difference < 1e-4 else "WRONG", f"{difference:.1e}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    names = sys.argv[1:] or sized(list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), tiny=["gemma2", "bloom"])
    rows = [[name, *outcome_of(name)] for name in names]
    title = f"Under transformers {transformers.__version__}"
    show(title, ["Family", "Outcome", "Detail"], [[*row[:2], textwrap.shorten(row[2], 110)] for row in rows])
    counts = collections.Counter(outcome for _, outcome, _ in rows)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(counts["FAILED"] + counts["WRONG"] > 0)
