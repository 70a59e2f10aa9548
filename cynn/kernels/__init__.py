"""Serial inner loops: one source, compiled per instruction set and dtype."""
