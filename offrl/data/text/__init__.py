"""Words, facts and private details in a chat's text."""
