"""What the inner loop does on a user's model, measured with the layer's own JVP and VJP."""
