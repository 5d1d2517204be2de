"""Trains a convolutional network under DDP, with each rank's batch matched to its speed.

    mpirun -n 2 python torch_ddp.py MNIST_FOLDER
    mpirun -n 1 python torch_ddp.py MNIST_FOLDER cuda : -n 1 python torch_ddp.py MNIST_FOLDER cpu
    torchrun --nproc-per-node 2 torch_ddp.py MNIST_FOLDER

The lines marked `# gemmate` are all that differs from a plain DDP script.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gemmate.torch  # gemmate


def read_idx(path: Path) -> torch.Tensor:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))


folder, device = Path(sys.argv[1]), sys.argv[2] if len(sys.argv) > 2 else "cpu"
images = read_idx(folder / "train-images-idx3-ubyte.gz")[:, None] / 127.5 - 1
labels = read_idx(folder / "train-labels-idx1-ubyte.gz").long()
dataset = TensorDataset(images, labels)
torch.manual_seed(0)
network = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
    nn.Linear(16 * (images.shape[2] // 2) * (images.shape[3] // 2), 10),
).to(device)

gemmate.torch.init_process_group()  # gemmate
sampler = gemmate.torch.BalancedBatchSampler(dataset, batch_size=128)  # gemmate
loader = DataLoader(dataset, batch_sampler=sampler)  # gemmate
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
gemmate.torch.Balancer(model, optimizer, sampler)  # gemmate

for epoch in range(5):
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
    if torch.distributed.get_rank() == 0:
        print(f"epoch {epoch}: rows {sampler.rows}, loss {loss.item():.3f}")
torch.distributed.destroy_process_group()
