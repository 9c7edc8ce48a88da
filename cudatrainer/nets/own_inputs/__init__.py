"""Input sets that a user's Python function lists. docs/inputs.md says what such a function may do."""
