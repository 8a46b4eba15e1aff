"""Response selection: a cross-encoder that judges whether a reply follows a context."""
