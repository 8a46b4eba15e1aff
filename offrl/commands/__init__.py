"""Commands that read or plan, and run no stage of their own."""
