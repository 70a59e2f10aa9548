"""Train a small convolutional network on the 8x8 digits that ship with cynn."""

import numpy as np

import cynn

images, labels = cynn.datasets.load_digits()
test_indices, train_indices = np.split(np.random.default_rng(0).permutation(len(images)), [360])

cynn.manual_seed(0)
net = cynn.Sequential(
    cynn.Conv2d(1, 32, 3, padding="same"),
    cynn.BatchNorm(32),
    cynn.ReLU(),
    cynn.Conv2d(32, 32, 3, padding="same"),
    cynn.BatchNorm(32),
    cynn.ReLU(),
    cynn.MaxPool2d(2),
    cynn.Flatten(),
    cynn.Dropout(0.3),
    cynn.Linear(4 * 4 * 32, 10),
)
trainer = cynn.Trainer(net, cynn.CrossEntropy(), cynn.Adam(lr=5e-3))
trainer.fit(images[train_indices], labels[train_indices], epochs=20, schedule="cosine")

accuracy = np.mean(net.predict(images[test_indices]).argmax(1) == labels[test_indices])
print(f"accuracy on {len(test_indices)} held-out images: {accuracy:.2%}")
