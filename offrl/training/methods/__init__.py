"""The training methods, one file each: the samples to train on, and a pure loss."""
