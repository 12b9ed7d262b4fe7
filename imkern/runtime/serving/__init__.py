"""An HTTP server that speaks the protocol of text-embeddings-inference."""
