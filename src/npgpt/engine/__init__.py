"""The one generation loop: requests, cache pages, scheduling, sampling and stop rules."""
