"""Tiny random models of each family, saved as transformers saves them."""

import copy
from pathlib import Path

VOCABULARY = 211
BASE = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # sharp enough attention that a wrong mask or position moves the logits
    "bos_token_id": None,
    "eos_token_id": None,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **parameters}}


MODELS = {
    "llama3": rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
    | {"num_hidden_layers": 5},
    "llama2": {"num_key_value_heads": 4, **rope("linear", factor=2.0)},
    "llama_biased": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "llama_dynamic": {"max_position_embeddings": 32, **rope("dynamic", factor=4.0)},
    "llama_longrope": rope(
        "longrope", short_factor=[1.0] * 8, long_factor=[3.0] * 8, original_max_position_embeddings=48, factor=4.0
    ),
    "mistral": {"model_type": "mistral", "sliding_window": 13, "num_key_value_heads": 1},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True}
    | rope("yarn", factor=4.0, original_max_position_embeddings=512),
    "gemma3": {
        "model_type": "gemma3_text",
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 24,
        "pad_token_id": None,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 30},
    "qwen3_moe": {"model_type": "qwen3_moe", "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}

_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LINEAR |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_LATENT = {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "v_head_dim": 16, "head_dim": 8}
_LATENT |= {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SLIDING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_GEMMA4 = {"model_type": "gemma4_text", "global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY, **_SLIDING}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
# These run through transformers' own layers. Each family is here for something that no other has.
ADAPTED = {
    "phi3": {"model_type": "phi3", "sliding_window": 20},
    "olmo2": {"model_type": "olmo2", "head_dim": 12},  # which a kernel takes only padded
    "granite": {"model_type": "granite", "attention_multiplier": 0.5, "logits_scaling": 2.0},
    "glm4": {"model_type": "glm4"},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0, 1]},
    "gpt2": {"model_type": "gpt2"},
    "gemma2": {"model_type": "gemma2", "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 16, **_SLIDING},
    "gemma4": _GEMMA4 | {"global_head_dim": 264, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True},
    "gemma4_shared": _GEMMA4
    | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 8},
    "gpt_oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, **_SLIDING},
    "qwen3_5": {"model_type": "qwen3_5_text", **_LINEAR},
    "qwen3_next": {"model_type": "qwen3_next", "num_experts": 4, "shared_expert_intermediate_size": 16}
    | (_LINEAR | _EXPERTS),
    "deepseek_v2": {"model_type": "deepseek_v2", "q_lora_rank": None, **_LATENT, **_EXPERTS},
    "deepseek_v3": {"model_type": "deepseek_v3", "q_lora_rank": 16, **_LATENT, **_EXPERTS},
    "bamba": {"model_type": "bamba", "attn_layer_indices": [1], **_MAMBA},  # it must be told its positions
    "falcon_h1": {"model_type": "falcon_h1", "mamba_d_ssm": 64, **_MAMBA},  # attention and a state in one layer
    "longcat": {
        "model_type": "longcat_flash",
        "num_layers": 2,
        "num_hidden_layers": 4,
        "q_lora_rank": 16,
    }  # picks twice
    | {"zero_expert_num": 4, "moe_topk": 3, "expert_ffn_hidden_size": 16, **_LATENT},
    "llama_gelu": {"hidden_act": "gelu"},
}
ADAPTED = {name: {"pad_token_id": None, "initializer_range": 0.1} | fields for name, fields in ADAPTED.items()}


def config_of(name: str, **changes):
    return copy.deepcopy(BASE | (MODELS | ADAPTED)[name] | changes)


def save(name: str, folder: Path, **changes):
    """Writes sharded weights and a tokenizer of one token a word, and returns transformers' model."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.manual_seed(0)
    config = AutoConfig.for_model(**config_of(name, **changes))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start as ones and biases as zeros, which would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="150KB")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model
