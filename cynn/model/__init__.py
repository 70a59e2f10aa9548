"""Networks as graphs of layer calls: `Input`, `Tensor`, `Model` and `gradient`."""
