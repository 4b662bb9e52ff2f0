"""Who holds which page of the KV cache, and which pages are kept for reuse. It knows no request."""
