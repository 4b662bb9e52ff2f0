"""An OpenAI-compatible HTTP server. Its modules need the `server` extra, all but `settings`."""
