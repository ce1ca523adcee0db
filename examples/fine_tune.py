"""Train a small Llama for a few steps on Pantile's operators, beside the stock model. It uses a GPU if there is one."""

import copy

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import pantile

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4)
stock = LlamaForCausalLM(config).to(device)
patched = copy.deepcopy(stock)
print(pantile.patch(patched))

text = torch.tensor([list(b"A pantile is an S-shaped roof tile.")], device=device)


def train(model, steps=8):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(steps):
        loss = model(text, labels=text).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


for step, (theirs, ours) in enumerate(zip(train(stock), train(patched), strict=True)):
    print(f"step {step}: stock loss {theirs:.4f}, Pantile loss {ours:.4f}")
