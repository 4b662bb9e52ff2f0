"""From a checkpoint to weights in memory."""
