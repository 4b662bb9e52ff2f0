"""The native backend: records a plan of kernel calls once, and runs it on a thread team."""
