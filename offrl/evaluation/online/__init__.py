"""What a server's feedback log says of a model: replay, pilots and splits."""
