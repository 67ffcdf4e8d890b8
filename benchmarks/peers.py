"""The tutorial's training loop, plain or under Lightning, run as a separate process.

`python -m benchmarks.peers plain|lightning DIRECTORY EPOCHS DEVICE` prints one line of JSON.
"""

import json
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def create_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 6, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 12, 5),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(192, 120),
        nn.ReLU(),
        nn.Linear(120, 60),
        nn.ReLU(),
        nn.Linear(60, 10),
    )


def train_with_plain_loop(model: nn.Module, loader: DataLoader, epochs: int, device: str) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    loss.item()  # waits for a GPU to finish


def train_with_lightning(model: nn.Module, loader: DataLoader, epochs: int, device: str) -> None:
    import pytorch_lightning

    class Module(pytorch_lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[torch.Tensor], _: int) -> torch.Tensor:
            images, labels = batch
            return nn.functional.cross_entropy(self.model(images), labels)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), lr=0.01)

    pytorch_lightning.Trainer(
        max_epochs=epochs, accelerator=device, logger=False, enable_checkpointing=False
    ).fit(Module(), loader)


def main(peer: str, directory: str, epochs: str, device: str) -> None:
    if peer == "lightning":
        import pytorch_lightning  # noqa: F401 - keeps the import out of the timing

    normalize = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
    train = datasets.FashionMNIST(directory, train=True, transform=normalize)
    test = datasets.FashionMNIST(directory, train=False, transform=normalize)
    model = create_cnn().to(device)
    start_time = time.perf_counter()
    train_model = {"plain": train_with_plain_loop, "lightning": train_with_lightning}[peer]
    train_model(model, DataLoader(train, batch_size=100, shuffle=True), int(epochs), device)
    seconds = time.perf_counter() - start_time
    model.cpu()
    with torch.no_grad():
        correct_count = 0
        for images, labels in DataLoader(test, batch_size=1000):
            correct_count += int((model(images).argmax(1) == labels).sum())
    print("\n" + json.dumps({"seconds": seconds, "accuracy": correct_count / len(test)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
