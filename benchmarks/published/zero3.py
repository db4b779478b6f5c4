"""A transformer of 6.86B parameters under ZeRO-3, with checkpointing and 512 tokens a rank.

With the argument `bf16`, master weights and the optimizer's state are in bfloat16 too.
"""

import os
import sys

import deepspeed
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, HEADS, TOKENS, VOCABULARY = 32, 4096, 32, 512, 50257
ALL_BF16 = "bf16" in sys.argv
CONFIG = {
    "train_micro_batch_size_per_gpu": 4,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
    "bf16": {"enabled": True, "bf16_master_weights_and_grads": ALL_BF16, "bf16_optimizer_states": ALL_BF16},
    "zero_optimization": {
        "stage": 3,
        "overlap_comm": True,
        "reduce_bucket_size": 50_000_000,
        "stage3_param_persistence_threshold": 0,
    },
    "torch_autocast": {"enabled": ALL_BF16, "dtype": "torch.bfloat16"},
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.after_attention, self.after_mlp = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        x = self.after_attention(x + self.attention(x, x, x)[0])
        return self.after_mlp(x + self.mlp(x))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids) + self.places(torch.arange(TOKENS, device=ids.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.head(x)


def main() -> None:
    deepspeed.init_distributed()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = Model()
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
    for _ in range(3):
        ids = torch.randint(VOCABULARY, (1, TOKENS), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=ALL_BF16):
            logits = engine(ids)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        engine.backward(loss)
        engine.step()
    print("figure", torch.cuda.max_memory_allocated() / 2**30)


if __name__ == "__main__":
    main()
