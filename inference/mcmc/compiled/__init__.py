"""The costliest kernels, as loops that numba compiles for the CPU.

The tensor kernels visit keys a colour at a time, which suits a GPU. These visit one key after
another while its rows are in the cache. The same tests judge both.
"""
