"""Optional methods for training and compression. docs/methods.md credits and measures each one."""
