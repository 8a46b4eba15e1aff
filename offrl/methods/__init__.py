"""The training methods, one file each: rows to train on, a pure loss, and an inference rule."""
