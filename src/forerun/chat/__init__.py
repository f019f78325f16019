"""Conversations, schemas and tool calls, in no protocol's wire format."""
