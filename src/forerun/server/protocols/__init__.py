"""Each protocol is two translations: its JSON to a request, and events to its JSON."""
