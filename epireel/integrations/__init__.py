"""One small module for each trainer. The core imports none of them."""
