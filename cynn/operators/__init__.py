"""The operations behind the operators of `Tensor`."""
