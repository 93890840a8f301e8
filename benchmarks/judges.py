"""A small classifier, trained on real data, that judges generated data."""

import torch
from torch import nn


def train_judge(images, labels, epochs=2):
    """N×1×H×W floats and their classes → a function from such arrays to classes."""
    torch.manual_seed(0)
    layers = []
    for inputs, width in ((1, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    tail = nn.Flatten(), nn.Dropout(0.2), nn.LazyLinear(int(labels.max()) + 1)
    network = nn.Sequential(*layers, *tail)
    images, labels = torch.tensor(images), torch.tensor(labels)
    network(images[:2])
    network.to(memory_format=torch.channels_last)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(images)).split(64)]
    optimiser = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, len(batches))
    for rows in batches:
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(images[rows]), labels[rows]).backward()
        optimiser.step()
        schedule.step()

    @torch.no_grad()
    def judge(values):
        return (
            torch.cat([network.eval()(x) for x in torch.tensor(values).split(256)])
            .argmax(1)
            .numpy()
        )

    return judge
