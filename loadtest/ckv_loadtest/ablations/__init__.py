"""The comparisons of `ckv methods` that need a server or the load tester."""
