"""PyTorch's and NumPy's sides of the benchmarks, each served by a process of its own.

That process may be another Python, which has no gemmate: these files import only each other.
"""
