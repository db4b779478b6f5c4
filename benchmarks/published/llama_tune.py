"""A full fine-tune of Llama 3.2 3B as torchtune measured it: 2 x 4,096 tokens in bf16, compiled, with a chunked loss.

It has none of the levers. The argument `in_backward` steps each parameter as soon as its gradient is whole.
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional

BATCH, TOKENS, VOCABULARY, CHUNKS = 2, 4096, 128256, 8
LAYERS, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_WIDTH = 28, 3072, 8192, 24, 8, 128


class RmsNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    """x is [batch, tokens, heads, width], and turns [tokens, 1, width / 2, 2]."""
    (a, b), (cos, sin) = x.float().unflatten(-1, (-1, 2)).unbind(-1), turns.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = RmsNorm(), RmsNorm()
        self.query, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, KV_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, MLP_WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(MLP_WIDTH, WIDTH, bias=False)

    def attend(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (part(x).unflatten(-1, (-1, HEAD_WIDTH)) for part in (self.query, self.key, self.value))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (each.repeat_interleave(HEADS // KV_HEADS, 2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attend(self.attention_norm(x), turns)
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.norm = nn.Embedding(VOCABULARY, WIDTH), RmsNorm()
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.register_buffer("turns", torch.empty(TOKENS, 1, HEAD_WIDTH // 2, 2, dtype=torch.float32))

    def forward(self, ids: Tensor) -> list[Tensor]:
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return [functional.linear(chunk, self.words.weight) for chunk in self.norm(x).chunk(CHUNKS, 1)]


@torch.compile
def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


def loss_of(model: Llama, ids: Tensor) -> Tensor:
    chunks = zip(model(ids), ids.chunk(CHUNKS, 1), strict=True)
    return torch.stack([summed_loss(logits.flatten(0, 1), targets.flatten()) for logits, targets in chunks]).mean()


def step_in_backward(parameter: Tensor) -> None:
    optimizer = torch.optim.AdamW([parameter], fused=True)

    def step(_: Tensor) -> None:
        optimizer.step()
        optimizer.zero_grad()

    parameter.register_post_accumulate_grad_hook(step)


def main() -> None:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = Llama()
    torch.set_default_dtype(torch.float32)
    for block in model.blocks:
        block.compile()
    optimizer = None if "in_backward" in sys.argv else torch.optim.AdamW(model.parameters(), fused=True)
    for parameter in () if optimizer else model.parameters():
        step_in_backward(parameter)
    for _ in range(3):
        loss_of(model, torch.randint(VOCABULARY, (BATCH, TOKENS)).cuda()).backward()
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()
    print("figure", torch.cuda.memory_stats()["active_bytes.all.peak"] / 2**30)


if __name__ == "__main__":
    main()
