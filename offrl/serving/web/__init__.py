"""The script and the pages that the server sends to browsers."""
