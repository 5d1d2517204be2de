"""Multiplies bfloat16 tensors where they lie: on the GPU if there is one, in PyTorch's stream."""

import torch

import gemmate

device = "cuda" if torch.cuda.is_available() else "cpu"
a = torch.randn(300, 500, device=device).bfloat16()
gram = gemmate.matmul(a, a.T, out=torch.empty(300, 300, device=device))
exact = a.double() @ a.double().T
print("relative error", ((gram - exact).norm() / exact.norm()).item())
