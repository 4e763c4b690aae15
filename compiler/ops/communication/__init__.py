"""The ops through which replicas reach each other and the host."""
