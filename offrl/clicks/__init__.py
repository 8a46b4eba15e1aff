"""The bank of logged replies that clicks are predicted over, and the baseline that predicts them from words."""
