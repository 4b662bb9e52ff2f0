"""One reader a file format. Each gives raw tensors, and knows no family and no Hub."""
