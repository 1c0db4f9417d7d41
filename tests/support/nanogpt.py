"""A small GPT under nanoGPT's tensor names, written from the mathematics as an independent reference."""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width, heads, bias):
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width, bias=bias), nn.LayerNorm(width, bias=bias)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width, bias), "c_proj": nn.Linear(width, width, bias)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width, bias), "c_proj": nn.Linear(4 * width, width, bias)}
        )

    def forward(self, stream):
        query, key, value = self.attn.c_attn(self.ln_1(stream)).unflatten(-1, (3, self.heads, -1)).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key) / query.shape[-1] ** 0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(future, -torch.inf).softmax(-1), value)
        stream = stream + self.attn.c_proj(mixed.flatten(2))
        return stream + self.mlp.c_proj(F.gelu(self.mlp.c_fc(self.ln_2(stream))))


class SmallGPT(nn.Module):
    def __init__(self, vocab_size, block_size, n_embd, n_layer, n_head, bias, tied=True):
        super().__init__()
        parts = {"wte": nn.Embedding(vocab_size, n_embd), "wpe": nn.Embedding(block_size, n_embd)}
        parts["h"] = nn.Sequential(*(Block(n_embd, n_head, bias) for _ in range(n_layer)))
        self.transformer = nn.ModuleDict(parts | {"ln_f": nn.LayerNorm(n_embd, bias=bias)})
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        if tied:
            self.lm_head.weight = self.transformer.wte.weight
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, ids):
        stream = self.transformer.wte(ids) + self.transformer.wpe.weight[: ids.shape[1]]
        return self.lm_head(self.transformer.ln_f(self.transformer.h(stream)))


def build(config):
    """This file also serves as a recipe's `loader`."""
    return SmallGPT(**config)
