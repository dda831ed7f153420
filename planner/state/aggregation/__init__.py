"""The kernels that answer a window from a key's log. Imports the B+ tree of `state`, and `simd`."""
