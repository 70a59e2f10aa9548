"""One module per instruction set and dtype. setup.py gives each its flags."""
