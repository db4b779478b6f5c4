"""What scripts do besides training a transformer. It asserts what it would see on a card."""

import pickle
import sys

import torch
from torch import nn

net = nn.Sequential(
    nn.Conv2d(3, 32, 3),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(32, 32, 3, groups=32),
    nn.ConvTranspose2d(32, 8, 2, 2),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Dropout(),
    nn.Linear(8, 10),
).cuda()
torch.backends.cudnn.benchmark = "--benchmark" in sys.argv
torch.cuda.memory._record_memory_history()
for optimizer in (torch.optim.SGD(net.parameters(), 0.1, 0.9), torch.optim.Adam(net.parameters(), fused=True)):
    labels = torch.randint(10, (16,)).cuda()
    logits = net(torch.randn(16, 3, 128, 128).cuda())
    nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    assert 0 <= (logits.argmax(1) == labels).sum().item() <= 16

out, _ = nn.LSTM(16, 32, 2).cuda()(torch.randn(5, 3, 16, device="cuda"))
out.sum().backward()

numbers = torch.arange(10, device="cuda")
assert numbers[numbers % 3 == 0].tolist() == [0, 3, 6, 9]
assert torch.tensor([2, 2, 5], device="cuda").unique().tolist() == [2, 5]
assert torch.empty(10, 1 << 20, device="cuda")[numbers > 6].shape == (3, 1 << 20)
assert torch.equal(torch.ones(3, device="cuda").cumsum(0).cpu(), torch.tensor([1.0, 2.0, 3.0]))
assert torch.special.entr(torch.empty(1 << 20, device="cuda")).shape == (1 << 20,)  # compiled at run time

try:
    torch.empty(1 << 40, device="cuda")
except torch.OutOfMemoryError:
    torch.cuda.empty_cache()

big = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
del big
assert torch.cuda.max_memory_allocated() >= 512 << 20
torch.cuda.reset_peak_memory_stats()
assert 0 < torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() < 100 << 20
assert torch.cuda.memory_reserved() >= torch.accelerator.memory_allocated() > 0
assert "Allocated memory" in torch.cuda.memory_summary()

torch.save(net.state_dict(), "model.pt")
assert set(torch.load("model.pt")) == set(net.state_dict())
torch.cuda.memory._dump_snapshot("own.pickle")
with open("own.pickle", "rb") as file:
    assert any(event["size"] == 512 << 20 for event in pickle.load(file)["device_traces"][0])
print("arguments:", sys.argv[1:])
