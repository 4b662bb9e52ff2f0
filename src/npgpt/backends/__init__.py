"""The two ways to run a network, in plain NumPy and on the native kernels, and the contracts that both keep."""
