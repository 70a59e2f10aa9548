"""The graph of a network, and the passes that turn it into a plan."""
