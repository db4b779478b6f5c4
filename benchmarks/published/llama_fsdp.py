"""Llama 3.1 8B under FSDP2 as torchtitan measured it: 2 x 8,192 tokens a rank, with selective checkpointing.

Launch it with torchrun. The argument `compile` compiles each block.
"""

import sys
from collections import Counter
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

BATCH, TOKENS, VOCABULARY = 2, 8192, 128256
LAYERS, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_WIDTH = 32, 4096, 14336, 32, 8, 128


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    @staticmethod
    def _normed(x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)

    def forward(self, x: Tensor) -> Tensor:
        return self._normed(x.float()).type_as(x) * self.weight


def rotated(q: Tensor, k: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    pairs = [torch.view_as_complex(each.float().reshape(*each.shape[:-1], -1, 2)) for each in (q, k)]
    turned = [torch.view_as_real(each * turns.view(1, TOKENS, 1, -1)).flatten(3) for each in pairs]
    return turned[0].type_as(q), turned[1].type_as(k)


def for_every_head(kv: Tensor) -> Tensor:
    repeated = kv.unsqueeze(3).expand(BATCH, TOKENS, KV_HEADS, HEADS // KV_HEADS, HEAD_WIDTH)
    return repeated.reshape(BATCH, TOKENS, HEADS, HEAD_WIDTH)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key, self.value = (nn.Linear(WIDTH, KV_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (part(x).view(BATCH, TOKENS, -1, HEAD_WIDTH) for part in (self.query, self.key, self.value))
        q, k = rotated(q, k, turns)
        k, v = for_every_head(k), for_every_head(v)
        mixed = functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_causal=True)
        return self.out(mixed.transpose(1, 2).contiguous().view(BATCH, TOKENS, WIDTH))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate = nn.Linear(WIDTH, MLP_WIDTH, bias=False)
        self.down = nn.Linear(MLP_WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, MLP_WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(), Mlp()
        self.attention_norm, self.mlp_norm = RmsNorm(), RmsNorm()

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        attended = x + self.attention(self.attention_norm(x), turns)
        return attended + self.mlp(self.mlp_norm(attended))


def keeping_attention_and_every_other_product() -> Any:
    products: Counter[bool] = Counter()  # counted apart in the forward pass and in its recomputation

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        keep = operator == torch.ops.aten._scaled_dot_product_flash_attention.default
        if operator == torch.ops.aten.mm.default:
            products[context.is_recompute] += 1
            keep = products[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("turns", torch.empty(TOKENS, HEAD_WIDTH // 2, dtype=torch.complex64))
        self.blocks = nn.ModuleList(
            checkpoint_wrapper(Block(), context_fn=keeping_attention_and_every_other_product, preserve_rng_state=False)
            for _ in range(LAYERS)
        )
        self.norm = RmsNorm()
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        x = self.norm(x)
        return self.head(x)


def sharded_model() -> Llama:
    with torch.device("meta"):
        model = Llama()
    if "compile" in sys.argv:
        for index, block in enumerate(model.blocks):
            model.blocks[index] = torch.compile(block, fullgraph=True)
    mesh = init_device_mesh("cuda", (distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for index, block in enumerate(model.blocks):
        fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=index < LAYERS - 1)
    fully_shard(model, mesh=mesh, mp_policy=precision, reshard_after_forward=False)
    return model.to_empty(device="cuda")


def main() -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # the source's release took flash attention, which its policy keeps
    distributed.init_process_group("nccl")
    model = sharded_model()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, foreach=True)
    for _ in range(3):
        ids, targets = (torch.randint(VOCABULARY, (BATCH, TOKENS)).cuda() for _ in range(2))
        optimizer.zero_grad()
        logits = model(ids)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
    print("figure", torch.cuda.max_memory_reserved() / 2**30)


if __name__ == "__main__":
    main()
