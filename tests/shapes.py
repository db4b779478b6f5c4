"""The configs of real models, for tests that need no weights."""

import json

from alloclab.devices.presets import preset

LLAMA_8B = preset("model", "llama3_8b")["config"]
LLAMA_70B = LLAMA_8B | {
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
}
_MISTRAL = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
MISTRAL_7B = _MISTRAL | {"model_type": "mistral", "vocab_size": 32000, "max_position_embeddings": 131072}
GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {"num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240, "sliding_window": 1024},
}
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
}


def keys_for(config, folder):
    """Saves the config, and gives the keys of a trial of it."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return f"model=hf model.name={folder} model.weights=random"
