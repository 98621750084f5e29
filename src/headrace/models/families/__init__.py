"""Each file holds a family's settings, tensor names, converter quirks and forward pass."""
