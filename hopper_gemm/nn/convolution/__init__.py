"""The layers of convolution, and which of a model's become ours."""
