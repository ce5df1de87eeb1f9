"""Attention on paged codes, and code expansion: torch reference, Numba and Triton. Internal."""
