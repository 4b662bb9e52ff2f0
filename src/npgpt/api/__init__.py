"""The request dialects, for the server and for bulk jobs. Nothing here knows HTTP."""
