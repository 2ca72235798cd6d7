"""A small transformer, which must train alike with einops' `rearrange` and with draster's."""

import copy

import einops
import pytest
import torch

import draster as dr


class Attention(torch.nn.Module):
    def __init__(self, rearrange):
        super().__init__()
        self.rearrange = rearrange
        self.embed, self.qkv, self.out = (torch.nn.Linear(8, n) for n in (8, 24, 8))

    def forward(self, images):
        x = self.embed(self.rearrange(images, "b c (h p) (w q) -> b (h w) (p q c)", p=2, q=2))
        q, k, v = self.rearrange(self.qkv(x), "b n (t h d) -> t b h n d", t=3, h=2)
        mixed = torch.softmax(q @ k.mT / 2, -1) @ v
        return x + self.out(self.rearrange(mixed, "b h n d -> b n (h d)")).relu()


def check_training(device, backend):
    def losses(model):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(5):
            optimizer.zero_grad()
            (loss := (model(images) - 1).square().mean()).backward()
            optimizer.step()
            found.append(loss.item())
        return found

    torch.manual_seed(0)
    images = torch.randn(3, 2, 4, 6).to(device, torch.float64)
    theirs = Attention(einops.rearrange).to(device, torch.float64)
    ours = copy.deepcopy(theirs)
    ours.rearrange = dr.rearrange
    if backend:
        ours = torch.compile(ours, backend=backend, fullgraph=True)
    expected = losses(theirs)
    assert losses(ours) == pytest.approx(expected, rel=1e-12) and expected[-1] < expected[0]
