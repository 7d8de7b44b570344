"""The HTTP APIs that agents call. Each only translates to and from a `ChatRequest`."""
