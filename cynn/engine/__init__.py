"""The runtime: operations, and the plans that call them without Python."""
