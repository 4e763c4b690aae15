"""Values that stay on the workers, and transfers to and from them."""
