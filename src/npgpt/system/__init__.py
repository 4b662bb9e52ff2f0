"""What any program needs of its machine: files, cores, memory, progress bars, and checks of arguments."""
