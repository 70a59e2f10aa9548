"""Train an LSTM and a transformer on the rows of Fashion-MNIST, in cynn and in PyTorch.

Both libraries start from the same weights, and take the same batches at the same learning rates.
"""

import argparse
import math

import numpy as np
import torch
from graph_networks import load_weights
from graph_torch import Recurrent
from torch import nn

import cynn

STEPS = FEATURES = 28  # an image's rows and columns
CLASS_COUNT = 10
HIDDEN_SIZE = 48
WIDTH, HEAD_COUNT, FEEDFORWARD_SIZE = 32, 2, 64
BATCH_SIZE, PEAK_LR, CLIP_NORM = 100, 0.01, 1.0


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(FEATURES, WIDTH)
        self.positions = nn.Embedding(STEPS, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, HEAD_COUNT, FEEDFORWARD_SIZE, dropout=0, batch_first=True
        )
        self.head = nn.Linear(WIDTH, CLASS_COUNT)

    def forward(self, x):
        return self.head(self.block(self.projection(x) + self.positions.weight).mean(1))


def build_lstms():
    network = cynn.Sequential(
        cynn.LSTM(FEATURES, HIDDEN_SIZE, return_sequences=False),
        cynn.Linear(HIDDEN_SIZE, CLASS_COUNT),
    )
    return network, Recurrent(nn.LSTM, (STEPS, FEATURES), HIDDEN_SIZE, CLASS_COUNT)


def build_transformers():
    network = cynn.Sequential(
        cynn.Linear(FEATURES, WIDTH),
        cynn.PositionalEmbedding(STEPS, WIDTH),
        cynn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, FEEDFORWARD_SIZE, dropout=0),
        cynn.GlobalAvgPool(),
        cynn.Linear(WIDTH, CLASS_COUNT),
    )
    return network, Transformer()


def list_steps(row_count, epochs, seed):
    """Return each step's row indices and learning rate, which follows a cosine to zero."""
    rng = np.random.default_rng(seed)
    order = np.concatenate([rng.permutation(row_count) for _ in range(epochs)])
    count = len(order) // BATCH_SIZE
    return [
        (rows, PEAK_LR * (1 + math.cos(math.pi * index / count)) / 2)
        for index, rows in enumerate(np.array_split(order, count))
    ]


def train_cynn(network, x, y, steps):
    optimizer = cynn.Adam()
    trainer = cynn.Trainer(network, cynn.CrossEntropy(), optimizer, clip_norm=CLIP_NORM)
    for rows, lr in steps:
        optimizer.lr = lr
        trainer.step(x[rows], y[rows])
    return network.predict


def train_pytorch(module, x, y, steps):
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    for rows, lr in steps:
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        logits = module(torch.from_numpy(x[rows]))
        nn.functional.cross_entropy(logits, torch.from_numpy(y[rows]).long()).backward()
        nn.utils.clip_grad_norm_(module.parameters(), CLIP_NORM)
        optimizer.step()
    module.eval().requires_grad_(False)
    return lambda x: module(torch.from_numpy(x)).numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    (images, y), (test_images, test_y) = cynn.datasets.load_idx_folder(options.directory)
    x, test_x = (
        array.reshape(-1, STEPS, FEATURES) / np.float32(127.5) - 1
        for array in (images, test_images)
    )
    steps = list_steps(len(x), options.epochs, options.seed)
    torch.manual_seed(options.seed)
    for name, build_models in ("lstm", build_lstms), ("transformer", build_transformers):
        network, module = build_models()
        load_weights(network, {key: value.numpy() for key, value in module.state_dict().items()})
        accuracies = [
            np.mean(train(model, x, y, steps)(test_x).argmax(1) == test_y)
            for train, model in ((train_cynn, network), (train_pytorch, module))
        ]
        print(f"{name}: cynn {accuracies[0]:.2%}, PyTorch {accuracies[1]:.2%}", flush=True)


if __name__ == "__main__":
    main()
