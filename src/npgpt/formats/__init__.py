"""Weight formats: how matrices are packed in memory."""
