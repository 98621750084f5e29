"""The dilated convolution."""
