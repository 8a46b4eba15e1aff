"""What an agent can see beside the chat: the ticket's fields, and help-centre articles."""
