"""The NumPy backend: eager, short and slow. It is the oracle of the kernels."""
