"""Studies, ablations and the quality benchmark. Nothing that trains or serves imports them."""
