"""The SGLang engine: a server process, which a replica drives over HTTP."""

# One for its HTTP routes, and one where its own ranks meet.
PORTS_PER_SERVER = 2
KEY_VARIABLE = "SGLANG_API_KEY"
