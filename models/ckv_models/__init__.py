"""The pool and its router, the backbones, and the model bundle. Internal."""
